"""Video clips with captions: our data sets, CLIP4MC's files, and the files from which data sets are prepared."""
