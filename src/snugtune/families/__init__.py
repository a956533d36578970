"""What differs between model families. Whatever is missed here is caught by the check at load."""
