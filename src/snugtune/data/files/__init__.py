"""From files, folders, the hub and Python objects to numbered records."""
