"""From a data source to a validated dataset with fixed splits and cached pixels.

1. `readers.read_source` lists a source's images and labels as a `source_index.SourceIndex`.
2. `image_index` decodes each image once, through `imaging`, and caches its metadata.
3. `classes`, `groups` and `duplicates` derive the labels and the images that must stay together.
4. `splits` assigns splits and folds, and `leaks` counts the overlap in the source's own splits.
5. `dataset.build_dataset` runs steps 2 to 4, and `validation` reports errors and warnings.

docs/architecture.md lists the steps to add a source reader or an image file format.
"""
