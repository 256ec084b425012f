"""The configs and demos that ship in the package.

`serve_config.yaml` is the default config. In a checkout, it and the demos are links to those at the root,
and a wheel holds their content. `starter.yaml` is what `roundhouse init` writes. It names no path, so it
can be served from any folder.
"""
