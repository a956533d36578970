"""What users read: progress, plans, data and reports."""
