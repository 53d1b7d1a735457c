"""One definition per custom op. `table.py` lists them."""
