"""From a config file, options and a data folder to the one config that runs."""
