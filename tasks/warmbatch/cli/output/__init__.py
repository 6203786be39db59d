"""What commands print: reports, progress bars and logs."""
