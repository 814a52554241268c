"""Every speed-up. `twins` puts fast classes into a config, and `choose` picks the path that each call takes."""
