"""Files that lie among the data and plainly are none of it: keys, backups, scripts and other tools' side files."""

import re
from collections.abc import Callable, Iterable, Mapping

from maskloom.inputs.sniff import DATA_SUFFIXES, suffix_of


def _named(suffixes: str, names: str) -> re.Pattern[str]:
    return re.compile(rf".*\.({suffixes.replace(' ', '|')})|{names}", re.IGNORECASE)


DESCRIPTION = re.compile(
    r"(readme|licen[cs]e|notice|copying|changelog|citation|contributing|data_?(sheet|card))(\.(md|txt|rst|cff|bib))?",
    re.IGNORECASE,
)
_CODE = _named(
    "py pyi ipynb sh bash zsh bat cmd ps1 pl rb r lua php sql js mjs jsx ts tsx vue css scss c h cc cpp hpp cu cs "
    "go rs java kt scala swift hs slurm sbatch",
    "makefile|dockerfile",
)
_SETTINGS = _named(
    "yaml yml toml ini cfg conf lock log idx index metadata", r"requirements.*\.txt|nohup\.out|slurm-\d+\.out"
)
_TOKENIZER = re.compile(r"tokenizer(_config)?\.json|special_tokens_map\.json|vocab\.(txt|json)|merges\.txt")
_ABOUT = re.compile(
    r"(.*[._-])?(meta|metadata|stats|statistics|manifest|config|schema|info|croissant|datapackage|executor|package|"
    r"package-lock|tsconfig)\.json"
)
_ALWAYS_BESIDE = _named(
    r"md5 sha1 sha256 sha512 crc dvc pyc ds\.metadata (jsonl?|gz|zst|tar)\.(idx|index|lock) "
    r"png jpe?g gif webp ico icns bmp mp[34] wav ttf otf woff2? dll dylib pyd exe (abi3|cpython-.*)\.so",
    r"(md5|sha\d+|check)sums?(\.txt)?|desktop\.ini|.*:Zone\.Identifier|lib.*\.(a|so(\.\d+)+)",
)
_NEVER_IDS = (".txt", ".md", ".pkl", ".idx", ".index", ".model", ".jsonl", ".json", ".csv", ".tsv", ".parquet")

_SECRET = _named(
    r"env env\.(local|dev\w*|prod\w*|staging|bak) pem p12 pfx ppk jks keystore kdbx tfvars tfstate kubeconfig",
    r"id_(rsa|dsa|ecdsa|ed25519)(\.pub)?|_?netrc|kubeconfig|kaggle\.json|client_secret.*\.json|.*accesskeys\.csv|"
    r"(.*[._-])?(credentials|secrets?)\.(ya?ml|toml|ini|cfg)",
)
_MAYBE_SECRET = _named(
    "key", r"(.*[._-])?(credentials?|creds|secrets?|passwords?|token|(api)?keys?)(\.(txt|json|csv))?"
)
_SECRET_CONTENT = re.compile(
    r"\s*(-----BEGIN [A-Z ]*PRIVATE KEY|PuTTY-User-Key-File|(hf_|sk-|gh[pous]_|xox[bp]-)[\w-]{20,}\s*\Z)"
    r"|(Bag Attributes|-----BEGIN )[\s\S]*PRIVATE KEY"
    r'|\s*\{[^{}]*"(private_key|client_secret|refresh_token|api_key)"\s*:'
    r"|(\s*(#.*|\[.*\]|(export )?\w+ ?=.*)\n)*?\s*(export )?"
    r"((\w+_)?(KEY|TOKEN|SECRET|PASSWORD)=|aws_secret_access_key ?=)"
)
_SECRET_SETTING = re.compile(r"(?im)^ *\w*(password|secret|api_?key|(access|auth|hf)_token) *[:=] *[\"']?\w")
_PROSE = re.compile(r"([^\W\d_]+,? ){3}|[^\x00-\x7f]|[.!?]\s*\Z")
_BACKUP = re.compile(r".*(~|\.(bak|backup|swp|crdownload))|#.*#|~\$.*", re.IGNORECASE)
_BACKUP_MARK = re.compile(r"([._-](bak|backup|orig)|\.old)(?=[./]|$)|\.(tmp|part|save)$|(?<=/)backups?/", re.IGNORECASE)
_FEW_SCRIPTS = 3
_CODE_SIGN = re.compile(r"^#!|[;{]\s*$", re.MULTILINE)


def holds_records(name: str) -> bool:
    return suffix_of(name) in (*DATA_SUFFIXES, ".bin", ".npy")


def has_secret_name(name: str) -> bool:
    return any(kind.fullmatch(name.rpartition("/")[2]) for kind in (_SECRET, _MAYBE_SECRET))


def is_secret(name: str, head: str | None, field: str) -> bool:
    """An essay may be called "secrets.txt", so a name such as that counts only for a short file that is no prose."""
    base = name.rpartition("/")[2]
    if _SECRET.fullmatch(base):
        return True
    if head is None or f'"{field}"' in head or _CODE.fullmatch(base):
        return False
    if _SECRET_CONTENT.match(head[:2000]) or (_SETTINGS.fullmatch(base) and _SECRET_SETTING.search(head)):
        return True
    is_table = base.endswith(".csv") and field in head.partition("\n")[0]
    return bool(_MAYBE_SECRET.fullmatch(base)) and len(head) < 4000 and not is_table and not _PROSE.search(head)


def is_backup(name: str, others: Mapping[str, int]) -> bool:
    original = _BACKUP_MARK.sub("", name)
    return bool(_BACKUP.fullmatch(name.rpartition("/")[2])) or (original != name and original in others)


def is_source_tree(sizes: Mapping[str, int], scripts: set[str], has_records: bool) -> bool:
    """Whether the code among these files is the data, rather than the few scripts that fetched or cleaned it."""
    if not scripts:
        return False
    code, records, texts = [], [], []
    for name, size in sizes.items():
        base = name.rpartition("/")[2]
        if name in scripts:
            code.append(size)
        elif has_records and holds_records(name) and not _ABOUT.fullmatch(base):
            records.append(size)
        elif not (is_side_file(name, "records") or holds_records(name)):
            texts.append(size)
    if records:
        return len(code) > 2 * max(_FEW_SCRIPTS, len(records)) and (
            sum(code) > sum(records) or len(code) > 20 * len(records)
        )
    if len(code) > _FEW_SCRIPTS:
        return 10 * len(code) > len(texts)
    return len(texts) < 3 * len(code) and sum(texts) <= 10 * sum(code)


def scripts_among(names: Iterable[str], head: Callable[[str], str | None]) -> set[str]:
    scripts = {name for name in names if _CODE.fullmatch(name.rpartition("/")[2])}
    for suffix in (".cs", ".pl"):  # which also mean Czech and Polish
        alike = {name for name in scripts if name.endswith(suffix)}
        if alike and not _CODE_SIGN.search(head(min(alike)) or ""):
            scripts -= alike
    return scripts


def is_side_file(name: str, beside: str) -> bool:
    """`beside` is what the data is: "ids", "records" or "text"."""
    base = name.rpartition("/")[2]
    if _ALWAYS_BESIDE.fullmatch(base):
        return True
    if beside == "ids" and (suffix_of(name) in _NEVER_IDS or _CODE.fullmatch(base)):
        return True
    return beside != "text" and any(kind.fullmatch(base) for kind in (DESCRIPTION, _SETTINGS, _TOKENIZER))


def may_describe(name: str) -> bool:
    """Whether a JSON file is named as one that describes data. It may still hold records."""
    return name.endswith(".json") and bool(_ABOUT.fullmatch(name.rpartition("/")[2]))
