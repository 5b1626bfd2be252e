import os
from pathlib import Path

files = sorted(path for path in Path().rglob("*") if path.is_file() and path.parts[0] != "out")
note = Path("out", f"{os.environ['MIDWATCH_DATE']}.txt")
note.parent.mkdir(exist_ok=True)
note.write_bytes(b"".join(bytes(path) + b"\n" for path in files))
print(f"Hello from the sandbox. {note} lists the {len(files)} files of the workspace.")
