"""The formats that are known by name and not read: their signatures, and the way forward.

The table is asked before the formats that are only guessed at, so a signature must not fit a table
of numbers: a short word needs the bytes that follow it too.
"""

from __future__ import annotations

import re
import zlib
from typing import NamedTuple

from dltensor.formats.base import HEAD_BYTES, Input
from dltensor.formats.signatures import TAR, zip_holding
from dltensor.model.errors import UnknownFormatError
from dltensor.model.info import Shape

GZIP = rb"\x1f\x8b\x08"
_MOST_GZIP_BYTES = 1 << 16


class ForeignFormatError(UnknownFormatError):
    """The file is of a format that is not read. Nothing suggests that it is damaged."""


class Foreign(NamedTuple):
    """A format. `pattern` matches its first bytes or, as a `str`, the name of a zip member."""

    title: str
    pattern: bytes | str
    advice: str


def _through(loader: str) -> str:
    return f"load it with {loader}, and write the array with numpy.save"


def _table_through(loader: str) -> str:
    return f"load it with {loader}, and write the table as CSV"


_IMAGE, _BRAIN, _MESH = _through("Pillow"), _through("nibabel"), _through("meshio")
_SOUND, _VIDEO = _through("soundfile"), _through("PyAV")
_SHEET, _QUERY = "save the sheet as CSV", "export a table as CSV"
_FROM_R = "load it in R, and write it with write.csv"
_FROM_OCTAVE = "load it in Octave, and write it with `save -v7`"
_UNPACK = "unpack it, and name the file or folder within"
_COMMENTS = rb"(?:\s*+[#%][^\n]*+\n)*\s*+"
# Octave's text starting with a real matrix or scalar, which is a table if nothing follows it.
_OCTAVE_TABLE = (
    rb"(?:# Created by Octave[^\n]*\n)?\s*# name: \w+\s+# type: (?:global )?(?:float )?"
    rb"(?:scalar\s|matrix\s+# rows: (\d+)\s+# columns: (\d+)\s)"
)

FOREIGN = (
    # Archives come first, since one starts with a member's name, which may be anything.
    Foreign("a tar archive", TAR, _UNPACK),
    Foreign("a 7z archive", rb"7z\xbc\xaf\x27\x1c", _UNPACK),
    Foreign("a RAR archive", rb"Rar!\x1a\x07", _UNPACK),
    # Images. A DICOM file may have a TIFF header too.
    Foreign("a DICOM file", rb".{128}DICM[\x02\x08]\0", _through("pydicom")),
    Foreign("a PNG image", rb"\x89PNG\r\n\x1a\n", _IMAGE),
    Foreign("a JPEG image", rb"\xff\xd8\xff[\xc0-\xfe]", _IMAGE),
    Foreign("a JPEG 2000 image", rb"\0\0\0\x0cjP  |\xff\x4f\xff\x51", _IMAGE),
    Foreign("a GIF image", rb"GIF8[79]a", _IMAGE),
    Foreign("a BMP image", rb"BM.{12}[\x0c\x28\x34\x38\x6c\x7c]\0\0\0", _IMAGE),
    Foreign("a WebP image", rb"RIFF.{4}WEBP", _IMAGE),
    Foreign("an AVIF image", rb"\0\0..ftypavi[fs]", _IMAGE),
    Foreign("a HEIF image", rb"\0\0..ftyp(hei[cx]|mif1)", _through("pillow-heif")),
    Foreign("a Netpbm image", rb"P[1-6f] *[\r\n]" + _COMMENTS + rb"\d+ +\d+\s", _IMAGE),
    Foreign("a Netpbm image", rb"P[1-6] \d+ \d+( \d+)?+\s++(?!P\d)", _IMAGE),
    Foreign("a PFM image", rb"PF\n\d+ \d+\n", _through("OpenCV")),
    Foreign("an OpenEXR image", rb"v/1\x01", _through("OpenEXR")),
    # Volumes and grids
    Foreign("a NIfTI volume", rb".{344}n[i+]1\0|.{4}n[i+]2\0\r\n", _BRAIN),
    Foreign("an Analyze header", rb"(\x5c\x01\0\0|\0\0\x01\x5c).{344}\Z", _BRAIN),
    Foreign("a FreeSurfer MGH volume", rb"\0\0\0\x01(\0\0(?!\0\0)..){4}\0\0\0[\0-\x04]", _BRAIN),
    Foreign("an NRRD volume", rb"NRRD000\d", _through("pynrrd")),
    Foreign("a MetaImage volume", rb"ObjectType = Image|NDims = \d", _through("SimpleITK")),
    Foreign("an MRC volume", rb".{208}MAP [\x44\x11].\0\0", _through("mrcfile")),
    Foreign("a FITS file", rb"SIMPLE  = {20}[TF]", _through("astropy.io.fits")),
    Foreign("an ASDF file", rb"#ASDF \d", _through("asdf")),
    Foreign("a GRIB file", rb"GRIB...[\x01\x02]", _through("cfgrib")),
    Foreign("a ROOT file", rb"root\0[\0-\x1f]..\0\0\0", _through("uproot")),
    Foreign("HDF4", rb"\x0e\x03\x13\x01", "`h4toh5` converts it to HDF5"),
    Foreign(
        "an IDX file, as of MNIST", rb"\0\0[\x08\x09\x0b-\x0e][\1-\4]\0", _through("idx2numpy")
    ),
    # Databases and tables
    Foreign("an SQLite database", rb"SQLite format 3\0", _QUERY),
    Foreign("a DuckDB database", rb".{8}DUCK.\0\0\0", _QUERY),
    Foreign("an LMDB database", rb"\0{8}.{8}\xde\xc0\xef\xbe", _through("lmdb")),
    Foreign("a Feather 1 table", rb"FEA1\0", _table_through("pyarrow.feather")),
    Foreign("an ORC table", rb"ORC.{0,3}[\0-\x08]", _table_through("pandas.read_orc")),
    Foreign("an Avro file", rb"Obj\x01", _table_through("fastavro")),
    Foreign("a Stata table", rb"<stata_dta>", _table_through("pandas.read_stata")),
    Foreign("an SPSS table", rb"\$FL[23]@\(#\)", _table_through("pandas.read_spss")),
    Foreign("a SAS table", rb"\0{12}\xc2\xea\x81\x60", _table_through("pandas.read_sas")),
    Foreign("an R data file", rb"RD[XA][23]\n|X\n\0\0\0[\x02\x03]", _FROM_R),
    Foreign("an Excel workbook", r"xl/workbook\.(xml|bin)", _SHEET),
    Foreign("an OpenDocument file", r"META-INF/manifest\.xml", _SHEET),
    Foreign("an Excel 97 or other Office file", rb"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", _SHEET),
    Foreign("a PDF document", rb"%PDF-\d", "copy its table to a CSV file"),
    # Sound and video
    Foreign("WAV audio", rb"(RIF[FX]|RF64).{4}WAVE", _SOUND),
    Foreign("AIFF audio", rb"FORM.{4}AIF[FC]", _SOUND),
    Foreign("FLAC audio", rb"fLaC[\0\x80]", _SOUND),
    Foreign("Ogg audio", rb"OggS\0", _SOUND),
    Foreign("MP3 audio", rb"ID3[\x02-\x04]\0|\xff[\xf3\xfb].{2,34}(Xing|Info)", _SOUND),
    Foreign("MP4 audio or video", rb"\0\0..ftyp", _VIDEO),
    Foreign("AVI video", rb"RIFF.{4}AVI ", _VIDEO),
    Foreign("Matroska or WebM video", rb"\x1a\x45\xdf\xa3", _VIDEO),
    # Models
    Foreign("a torch.export archive", r".*/archive_format", "torch.save its state_dict"),
    Foreign("an ExecuTorch program", rb"...\0ET\d\d", "torch.save the model's state_dict"),
    Foreign("a TensorFlow Lite model", rb"...\0TFL3", "tf2onnx converts it to ONNX"),
    Foreign("a ggml model from before GGUF", rb"(lmgg|fmgg|tjgg)...\0", "get its GGUF version"),
    # What other programs dump. As text, much of it would pass for one table.
    Foreign("Octave's binary format", rb"Octave-1-[LB]", _FROM_OCTAVE),
    Foreign(
        "Octave's text format",
        rb"(?!%s)(# Created by Octave|%s" % (_OCTAVE_TABLE, _COMMENTS)
        + rb"# name: \w+\s+# type: [\w ]*(matrix|scalar|string|range|struct|cell|bool)\s)",
        _FROM_OCTAVE,
    ),
    Foreign("R source, as dput writes", rb"(\S+ <-\s+)?structure\(", _FROM_R),
    Foreign("ncdump's text", rb"netcdf [^\n]+ \{\r?\n", "`ncgen -k nc4` converts it to HDF5"),
    Foreign("h5dump's text", rb'HDF5 "[^\n]+" \{', "name the HDF5 file that it was made from"),
    Foreign("an OpenCV YAML file", rb"%YAML:1\.0", _through("cv2.FileStorage")),
    Foreign("an Armadillo file", rb"ARMA_[A-Z]{3}_(TXT|BIN)_", "save it again as csv_ascii"),
    Foreign("a Kaldi archive", rb"\S++ (\0B[A-Z]| \[\s+[-\d])", _through("kaldiio")),
    Foreign("a LAMMPS dump", rb"ITEM: (TIME|UNITS)", _through("ASE")),
    Foreign("an ARFF table", _COMMENTS + rb"(?i:@relation)\s", _table_through("scipy.io.arff")),
    Foreign(
        "a LIBSVM data file",
        _COMMENTS
        + rb"[-+\d.,]+(?!( +\d\d?:\d\d)+\s*\n)( +(qid|\d+):[-+\d.eE]+)+\s*(\n|#|[\d:]*\Z)",
        "load it with sklearn.datasets.load_svmlight_file, and write it with scipy.sparse.save_npz",
    ),
    Foreign("a VTK file", rb"# vtk DataFile", _MESH),
    Foreign("a PLY mesh", rb"ply\r?\nformat ", _MESH),
    Foreign("an OFF mesh", rb"OFF\r?\n" + _COMMENTS + rb"\d+ \d+ \d+\s", _MESH),
    Foreign("a Gmsh mesh", rb"\$MeshFormat", _MESH),
    Foreign("an STL mesh", rb"solid[^\n]*\n\s*facet normal", _MESH),
    Foreign(
        "an OBJ mesh", rb"(\s*(#|mtllib |[og] \D)[^\n]*\n)*\s*(v( +[-+\d.e]+){3}\s+){3}", _MESH
    ),
    Foreign("a LAS point cloud", rb"LASF.{20}\x01[\0-\x04]", _through("laspy")),
    Foreign("JSON", rb'\s*(\{\s*\n\s*"|\{"[^\n]*(\n\{"|\s*\Z)|\[\s*(\{\s*"|\n))', _through("json")),
    Foreign(
        "an array printed in brackets",
        rb"\s*(array\(|tensor\()?\["
        rb"(\s*\[[-+\d.\s[]|\s*+[-+\d.e]++[, ][-+\d.,e\s]++(\]\s*(\)|\[|\Z)|\Z))",
        "write it with numpy.save or numpy.savetxt; as JSON, it loads with Python's json",
    ),
)


def refuse_foreign(file: Input) -> None:
    """Raise `ForeignFormatError` if the table has the file's format, gzipped or not."""
    inflated = _inflated_head(file)
    for title, pattern, advice in FOREIGN:
        if isinstance(pattern, str):
            is_match = zip_holding(pattern)(file)
        else:
            is_match = bool(re.match(pattern, inflated or file.head, re.DOTALL))
        if is_match:
            what = f"{title} (gzipped)" if inflated else title
            raise ForeignFormatError(f"this is {what}, which is not read; {advice}", file.path)


def octave_table_shape(file: Input) -> Shape | None:
    """Return the shape of the first variable, if the file is Octave's text and may be a table."""
    found = re.match(_OCTAVE_TABLE, _inflated_head(file) or file.head)
    return found and (int(found[1] or 1), int(found[2] or 1))


def several_octave_variables() -> ForeignFormatError:
    what = "Octave's text format, with more than one matrix or a part of one"
    return ForeignFormatError(f"this is {what}, which is not read; {_FROM_OCTAVE}")


def _inflated_head(file: Input) -> bytes:
    """Return the first bytes within a gzip stream, or none if the file is not a sound one."""
    if not re.match(GZIP, file.head):
        return b""
    data = file.source.read(0, min(file.source.size, _MOST_GZIP_BYTES))
    try:
        return zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(data, HEAD_BYTES)
    except zlib.error:
        return b""
