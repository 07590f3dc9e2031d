"""LightningDOT (Sun et al., NAACL 2021): a two-tower image-text retriever."""
