"""Files whose folder a trainer puts first on sys.path. Their names must shadow nothing."""
