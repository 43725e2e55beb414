"""The HDF5 container, for the formats that live in one.

    file = open_file(source, resources)     # any Source; closed with `resources`
    with file.explaining():                 # turns h5py's exceptions into ours
        target = file.follow(file.root, b"a/b")     # a low-level id, or an Opaque
        values = open_dataset(target, file)             # an Array, or an Opaque

`file.handle` is the `h5py.File`. Indexing it by name follows links into other files, which
`follow` never does. Arrays are in HDF5's own axis order, keep no dataset open, and stay readable
until `resources` closes.
"""
