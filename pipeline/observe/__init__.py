"""What people and monitors see: metrics, the log and progress bars."""
