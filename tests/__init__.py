"""A regular package, because mmsegmentation installs one of the same name that would otherwise win."""
