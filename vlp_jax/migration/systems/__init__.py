"""The originals' scripts: for each, a table of its options with their defaults, and rules for those that combine."""

from vlp_jax.migration.systems.affection import AFFECTION
from vlp_jax.migration.systems.clip4mc import CLIP4MC
from vlp_jax.migration.systems.lightningdot import LIGHTNINGDOT
from vlp_jax.migration.systems.mabsa import MABSA
from vlp_jax.migration.systems.oscar import OSCAR
from vlp_jax.migration.systems.uniter import UNITER

SYSTEMS = {
    "lightningdot": LIGHTNINGDOT,
    "uniter": UNITER,
    "oscar": OSCAR,
    "mabsa": MABSA,
    "clip4mc": CLIP4MC,
    "affection": AFFECTION,
}
