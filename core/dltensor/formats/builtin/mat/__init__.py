"""MATLAB's `.mat`: three unrelated layouts for the same variables, which are column-major.

v5 (also saved as -v6 and -v7) and v7.3 start with 116 bytes of text, 8 for the offset of the
objects' own data, the version, and `MI` as one number, which shows the byte order. v4 has no
header. Specification: MathWorks' "MAT-File Format", which leaves out v7.3.
"""
