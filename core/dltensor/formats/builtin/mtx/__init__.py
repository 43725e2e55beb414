"""Matrix Market, as NIST's "The Matrix Market Exchange Formats: Initial Design" lays it out.

    %%MatrixMarket matrix LAYOUT FIELD SYMMETRY
    % comments
    ROWS COLUMNS [ENTRIES]
    ROW COLUMN VALUE           `coordinate`: counted from 1, in any order
    VALUE                      `array`: column by column

A complex value is two numbers, and a pattern has none. The symmetries store the lower half.
"""
