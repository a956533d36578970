"""The causes that the doctor knows, one function each, and the changes that mend them."""
