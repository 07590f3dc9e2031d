"""What the systems on CLIP's towers share. They read pixels, where those of `regiontext` read regions."""
