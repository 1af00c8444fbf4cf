"""What people read: text, progress, plots and HTML pages."""
