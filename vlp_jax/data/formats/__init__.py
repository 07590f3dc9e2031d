"""The readers of users' files. docs/data.md lists the formats.

A *record* is one line of a table or one object of JSON, as a mapping from the names of its fields to their values.
A field's *role* is what it is used as: a column called "File Name" has the role "image". A *row* is what a kind of
data makes of a record, such as one caption of one picture. A *place*, such as "captions.csv, line 7", goes with every
record and row, so that a message can say where a fault is.

A file becomes rows in these steps:

1. `opening.open_source` takes a file or a folder, and gives each file to `reading.read_file`.
2. `reading.decode_file` turns the bytes into text. A workbook needs no such step.
3. `parsers` cuts JSON and subtitles into records. `tables` does so for CSV and workbooks, after finding their header.
4. `layouts` flattens nested records, and rewrites those of public data sets with the usual names.
   The result is a `source.RecordSource`, and `opening.detect_kind` tells which kind of data it holds.
5. That kind's reader, such as `data/captions/reading.py`, calls `RecordSource.read`. This looks up each field's role
   in `fields.ROLES`, has the reader convert one record at a time, and keeps an account of the records that are bad.
6. `entries` gives names, splits and texts one spelling and groups the rows by picture, and `paths` finds the files.

Some sources hold their pictures, and `embedded` is how those are passed on. `shard_set` joins Parquet and tar files,
each of which is a `shard.Shard`, and `rows` takes a program's own. Both join at step 4. `tfds` makes a source of a
TensorFlow Datasets data set, which joins at step 5.

A new file format is a function and a row in `parsers.TEXT_FORMATS`. A new arrangement of fields, as a public data
set has it, is a function and a row in `layouts.LAYOUTS`. Another name for a field is a word in `fields.ROLES`.
"""
