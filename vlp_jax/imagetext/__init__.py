"""What several recipes have in common. Most of it is for those that read captions and regions."""
