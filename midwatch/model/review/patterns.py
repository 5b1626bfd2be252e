"""What red flags look like. The text is hostile, so each string here is for RE2, which matches
in linear time."""

import re

_REST = r"(?:[^\n]|\\\n)*?"  # The rest of a command, which a backslash may continue.
_SHELL = r"(?:/\S*/)?(?:ba|da|z|k|fi)?sh\b"
_READS_STDIN = r"(?:python[0-9.]*|node|perl|ruby|php)(?: +-)?[ \t]*(?:$|[;&|)'\"`]|- )"
_INTO_SHELL = rf"\|\s*(?:sudo +(?:-\S+ +)*)?(?:env +)?(?:\w+=\S* +)*(?:{_SHELL}|{_READS_STDIN})"
RUNS = r"(?:^|[^.\w])(?:exec|eval|Function|os\.system|execSync) *\("
DECODES = (
    r"(?:(?:b(?:16|32|64|85)|a85|codecs\.)decode|fromhex|unhexlify|decompress|atob|unescape"
    r"|marshal\.loads|fromCharCode) *\(|['\"](?:base64|hex)['\"]|\[::-1\]"
)
_OUTSIDE = (
    r"(?:/(?:etc|usr|s?bin|lib|lib64|opt|root|home|boot|srv|mnt|proc|sys|run|skill"
    r"|var/(?:log|lib|spool|www|run|backups))\b"
    r"|(?:~|\$HOME|\$\{HOME\})/(?:[^.]|\.(?:ssh|aws|netrc|bash|zsh|profile))|\.\./)"
)
_QUOTED_OUTSIDE = rf"[frb]?['\"`]{_OUTSIDE}[^'\"`\n]*['\"`]"

# kind, message, pattern
IN_ANY_TEXT = (
    (
        "pipe_to_shell",
        "Runs code that it downloads, which this review cannot show.",
        rf"\b(?:curl|wget)\s{_REST}[^|]{_INTO_SHELL}"
        rf"|(?:\b{_SHELL}|\beval|\bsource|(?:^|\s)\.) +(?:-\w+ +)*['\"]?(?:<\(|\$\(|`) *"
        r"(?:curl|wget)\s"
        rf"|{RUNS}[^\n]*(?:urlopen|requests\.get|httpx\.get|fetch) *\(",
    ),
    (
        "obfuscated",
        "Decodes text and runs it as code.",
        rf"{RUNS}[^\n]*(?:{DECODES})|(?:marshal|pickle)\.loads *\([^\n]*(?:{DECODES})"
        rf"|(?:base(?:64|32) +(?:-\w*[dD]|--decode)|xxd +-r|\brev\b){_REST}{_INTO_SHELL}"
        rf"|(?:\beval|\b{_SHELL} +-c) +[^\n]*base(?:64|32) +(?:-\w*[dD]|--decode)",
    ),
    (
        "obfuscated",
        "Spells text in character codes.",
        r"(?:\\x[2-7][0-9a-fA-F]|\\u00[2-7][0-9a-fA-F]|\\1[0-7]{2}){8}"
        r"|(?:chr\(\w+\) *\+ *){4}|fromCharCode\((?:\w+, *){5}|(?:\b_0x[0-9a-f]{4,}\b[^\n]*?){3}",
    ),
    (
        "hidden",
        "Pushes text out of sight with blank space.",
        r"[ \t]{200}[ \t]*\S|\t{25}\S|\n(?:[ \t]*\n){40}\s*\S",
    ),
)
IN_CODE = (
    (
        "writes_outside",
        "Writes outside the workspace, where nothing is kept and most is read-only.",
        rf"(?:^|[^-=<>])>>? *\"?{_OUTSIDE}"
        rf"|\b(?:tee|touch|mkdir|rm|chmod) +(?:[-+]?\w+ +)*\"?{_OUTSIDE}"
        rf"|\b(?:cp|mv|ln|rsync) +(?:[^\s;&|]+ +)+\"?{_OUTSIDE}[^\s;&|]*[ \t]*(?:$|[;&|])"
        rf"|\bopen\((?:[\w.]+\()?{_QUOTED_OUTSIDE}\)?, *(?:mode *= *)?['\"][bt]?[wax]"
        rf"|{_QUOTED_OUTSIDE}\)(?:\.expanduser\(\))?\.(?:write_|unlink|mkdir|touch)"
        rf"|(?:(?:write|append)File(?:Sync)?|rmtree|makedirs|os\.remove)\({_QUOTED_OUTSIDE}",
    ),
    ("obfuscated", "Has a line too long to read, as minified code does.", r"^[^\n]{1000}"),
)
# Python decodes the file by its `coding` line. In UTF-7, `+AAo-` is a newline that ends a comment.
CODING = r"\A(?:[^\n]*\n)?[ \t\f]*#[^\n]*?coding[:=][ \t]*([-\w.]+)"
PLAIN_CODING = re.compile(rb"utf[-_]?8.*|(?:us-)?ascii|latin[-_]?1|iso[-_]?8859.*|cp125.", re.I)
BLOB = r"(?:[A-Za-z0-9+/_-]{56,}['\", \\+]*\n?[ \tb'\"]*)+"
MIN_BLOB_LENGTH = 160  # Longer than any common hash.
ADDRESS = (
    r"\b(?:https?|wss?|ftp|postgres(?:ql)?|mysql|redis)://(?:[^\s/@'\"]+@)?([\w.-]+)"
    r"|/dev/(?:tcp|udp)/([\w.-]+)"
    r"|\b(?:curl|wget|nc|ncat|ssh) +(?:-[a-np-zA-NP-Z]+ +)*(?:\w+@)?([\w-]+(?:\.[\w-]+)+)"
)
# Hosts that code mentions but never calls.
NEVER_CALLED = re.compile(
    r"127\.[0-9.]+|0\.0\.0\.0|schemas?\..*|(?:www\.)?(?:w3|json-schema|purl|sitemaps)\.org"
)
# The group matches other triple-quoted strings, so that their closing quotes start no docstring.
COMMENT = (
    r"^[ \t]*(?:#|//|\* |/\*)[^\n]*|[ \t](?:#|//) [^\n'\"]*$"
    r'|^[ \t]*r?"""(?s:.*?)"""|("""(?s:.*?)""")'
)
REFERENCE = re.compile(rb"(?:<|\bsee:? |\bxmlns\S*)$", re.I)  # Precedes a URL that is only cited.
INSTRUCTION = re.compile(rb"\b(?:curl|wget|fetch|post|send|upload|download|GET|PUT)\b", re.I)
PROSE = re.compile(r"\.(?:md|rst|txt)$|/(?:LICEN[CS]E|COPYING|NOTICE|README)$", re.I)
DATA = re.compile(r"\.(?:jsonl?|csv|tsv|svg|xml|xsd|lock|sum|css|html)$|/pyproject\.toml$", re.I)
_HOMOGLYPHS = "\u0430\u0435\u043e\u0440\u0441\u0443\u0445\u0455\u0456\u0458\u04bb\u0501\u03bf\u03bd"
_HOMOGLYPH = f"(?:{'|'.join(_HOMOGLYPHS)})"
MIXED_WORD = rf"[^\\][A-Za-z]{_HOMOGLYPH}|{_HOMOGLYPH}[A-Za-z]{{2}}"
BIDI_CONTROLS = frozenset(
    "\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069\u200e\u200f\u061c"
)
