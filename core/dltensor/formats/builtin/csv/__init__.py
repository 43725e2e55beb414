"""A table of numbers as text: RFC 4180, and what spreadsheets, numpy, pandas and R write.

    sep=;                      optional, as Excel has it
    Titles, and # comments     kept as metadata
    name;depth;flow            optional headings, kept as metadata
    a;1,5;20                   rows; a column of labels is left out and listed

The first lines decide the delimiter (`dialect`) and where the rows start (`outline`). The whole
file decides the dtype and which columns are labels (`body`, `columns`).
"""
