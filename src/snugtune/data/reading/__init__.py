"""From a record to a Row: which column plays which part, and what becomes of the others."""
