"""The globals that are known to build data, and those known to run code or reach outside.

Only the first list can make a pickle pass, so keep it narrow. A name in neither is not judged.
"""

from __future__ import annotations

import re

from dltensor.formats.shared.pickles import nodes

# These are judged by their arguments. A loader unpickles its first one.
GETATTR, LOAD_STORAGE = "builtins.getattr", "torch.storage._load_from_bytes"
_LOADERS = re.compile(
    r"((_|c|cloud)?[pP]ickle|dill|joblib)(\.\w+)?\._?loads?|torch(\.serialization)?\.load"
)
JOBLIB_ARRAYS = tuple(
    f"{home}joblib.numpy_pickle.NumpyArrayWrapper" for home in ("", "sklearn.externals.")
)

_PATH = r"pathlib(\._local)?\.(Pure)?(Posix|Windows)?Path"
_DATA = (
    r"builtins\.(bool|int|long|float|str|unicode|list|tuple|dict|frozenset|slice|x?range|object)",
    r"builtins\.(Ellipsis|NotImplemented)",
    r"collections\.(defaultdict|deque)|copyreg\.(_reconstructor|__newobj(_ex)?__)",
    r"argparse\.Namespace|types\.SimpleNamespace|array\.(array|_array_reconstructor)",
    r"datetime\.(date|time|datetime|timedelta|timezone)|decimal\.Decimal|fractions\.Fraction",
    rf"uuid\.UUID|{_PATH}",
    r"numpy\.(ndarray|dtype|matrix|recarray|record|bool_?|(u?int|float|complex)\d+)",
    r"numpy\._?core\.(multiarray\.(_reconstruct|scalar)|numeric\._frombuffer)",
    r"numpy\.ma(\.core)?\.(_mareconstruct|MaskedArray)",
    r"numpy\.random\._pickle\.__(randomstate|generator|bit_generator)_ctor",
    r"numpy\.random\.(_mt19937\.MT19937|_pcg64\.PCG64|bit_generator\.(__pyx_unpickle_)?SeedSequence)",
    r"ml_dtypes\.(bfloat16|float\d_\w+|u?int\d)",
    r"scipy\.sparse\._?(bsr|coo|csc|csr|dia|dok|lil)\.[a-z]{3}_(matrix|array)",
    r"torch\.nn\.modules\.\w+\.[A-Z]\w*|torch\.(strided|\w+_format|channels_last(_3d)?)",
    r"torch\.nn\.functional\.(relu|gelu|silu)|torch\._C\._nn\.gelu",
    r"torch\.torch_version\.TorchVersion|torch\.jit\._pickle\.(build_\w+|restore_type_tag)",
    r"torch\.distributed\._shard\.sharded_tensor\.api\.ShardedTensor",
    r"torch\.distributed\.checkpoint\.metadata\.(\w*Meta(data(Index)?)?|TensorProperties)",
    r"torch\.distributed\.checkpoint\.(metadata\._MEM_FORMAT_ENCODING|filesystem\._StorageInfo)",
    *map(re.escape, JOBLIB_ARRAYS),
)
_UNSAFE = {
    "runs commands": (
        r"(os|posix|nt)\.(system|popen\d?|exec\w+|(posix_)?spawn\w*|fork\w*|kill\w*|startfile)",
        r"(subprocess|_posixsubprocess|commands|popen2|pty|webbrowser|pip|ensurepip|venv)\..+",
        r"asyncio\..*subprocess.*|multiprocessing\.util\.spawnv_passfds|platform\.popen",
        r"(uuid\._get_command_stdout|pydoc\.\w*pager|torch\.utils\.collect_env\.run\w*)",
    ),
    "evaluates code": (
        r"builtins\.(eval|exec|execfile|compile|__import__|apply|breakpoint|globals|locals|vars)",
        r"(runpy|code|codeop|pdb|bdb|timeit|c?[pP]rofile|trace|doctest|marshal|imp|zipimport)\..+",
        r"(_?ctypes|cffi|importlib|_frozen_importlib\w*)\..+|pkgutil\.resolve_name|pydoc\.locate",
        r"types\.(Code|Function|Lambda)Type|dill\._dill\._create_(code|function)",
        r"cloudpickle\.\w+\._(make|fill)_(skel_func|function)",
        r"(_|c|cloud)?[pP]ickle\._?Unpickler|yaml\.(unsafe_)?load|pandas(\.io\.pickle)?\.read_pickle",
        r"torch\.(hub|jit|package|ops|utils\.cpp_extension)\.(\w+\.)?(load\w*|PackageImporter)",
        r"numpy\.testing\.(\w+\.)*runstring|numpy\.(f2py|distutils)\..+|sympy\.(\w+\.)*sympify",
        r"sys\.(modules|_getframe|settrace|setprofile)",
        r".+\.__(globals|builtins|subclasses|code|getattribute|import|loader)__(\..+)?",
    ),
    "reaches files": (
        r"(builtins|_?io|codecs|os|posix|nt|gzip|bz2|lzma|tarfile|shelve|dbm)\.(open\w*|file|FileIO)",
        r"(os|posix|nt)\.(remove\w*|unlink|rmdir|renames?|replace|ch(mod|own|dir|root)|mk\w+)",
        r"(os|posix|nt)\.(makedirs|(sym)?link|f?truncate|read|write|dup2|listdir|scandir|walk)",
        r"(shutil|tempfile|fileinput|linecache|_?sqlite3)\..+|zipfile\.(Py)?ZipFile",
        r"logging\.(FileHandler|handlers\..+)",
        r"numpy\.(\w+\.)*(load|loadtxt|genfromtxt|save|savez\w*|savetxt|fromfile|open_memmap)",
        r"torch(\.serialization)?\.save|pandas\.(\w+\.)*read_\w+",
        r"(torch|numpy)\.(\w+\.)*(from_file|tofile|dump)",
        rf"{_PATH}\.(open|(read|write)_\w+|touch|unlink|(mk|rm)dir|rename|replace|l?chmod|\w+link_to)",
    ),
    "reaches the network": (
        r"(_?socket|_?ssl|httplib|urllib2|(ftp|smtp|telnet|imap|pop)lib|xmlrpc|socketserver)\..+",
        r"(urllib\.request|http\.(client|server)|requests\.(api|sessions)|httpx|aiohttp|urllib3)\..+",
        r"urllib\.url(open|retrieve)|requests\.(get|post|put|request)|torch\.hub\.download\w+",
    ),
}
_DATA_PATTERN = re.compile("|".join(_DATA))
_UNSAFE_PATTERNS = {harm: re.compile("|".join(rows), re.DOTALL) for harm, rows in _UNSAFE.items()}


def is_loader(name: str) -> bool:
    return name == LOAD_STORAGE or bool(_LOADERS.fullmatch(name))


def builds_data(name: str) -> bool:
    return not nodes.is_foreign(name, scripted=False) or bool(_DATA_PATTERN.fullmatch(name))


def is_plain_attribute(owner: str, attribute: str) -> bool:
    """Return whether this is a public attribute of a known class that has no hold on a file."""
    is_public = attribute.isidentifier() and not attribute.startswith("_")
    return is_public and builds_data(owner) and not owner.endswith(("Path", "Storage"))


def harm_of(module: str, name: str) -> str | None:
    """Return what an unsafe global does, as in "runs commands", or None.

    A dotted name can reach one module through another, as `os.system` in `torch.serialization`.
    """
    steps = name.split(".")
    tails = (".".join(steps[at:]) for at in range(len(steps) - 1))
    names = [f"{module}.{name}", *tails]
    found = (harm for harm, rows in _UNSAFE_PATTERNS.items() if any(map(rows.fullmatch, names)))
    return next(found, None)
