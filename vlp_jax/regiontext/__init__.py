"""What the systems on captions and regions share: LightningDOT, UNITER and Oscar."""
