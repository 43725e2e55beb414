"""What the text formats share: `parsing` reads lines and numbers, and `printing` writes them."""
