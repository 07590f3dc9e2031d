"""UNITER, which LightningDOT also starts and learns from."""
