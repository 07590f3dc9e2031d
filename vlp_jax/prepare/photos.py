from vlp_jax.prepare.regions import prepare_photos as prepare_photos
