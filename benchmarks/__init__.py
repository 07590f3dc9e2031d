"""Speed against PyTorch. docs/performance.md has the method and the figures."""
