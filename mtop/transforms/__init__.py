"""Graph passes that keep every value. One pass per file; `pipeline.py` lists them."""
