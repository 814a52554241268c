"""Training and evaluation on mmengine's Runner, the same for every task."""
