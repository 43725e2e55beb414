"""What the text formats share: lines in, numbers to a spool, and lines out."""
