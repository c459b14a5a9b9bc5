"""The command line. Commands import what they need late, so that --help is quick."""
