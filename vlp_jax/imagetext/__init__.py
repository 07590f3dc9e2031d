"""What the recipes that read captions and regions have in common."""
