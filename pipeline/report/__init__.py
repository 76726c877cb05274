"""What changed in a model's calls: findings, and a page of charts."""
