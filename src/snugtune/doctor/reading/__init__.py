"""Read a script and its error without running anything, and find the Setup that decides its memory."""
