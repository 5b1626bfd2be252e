"""`schedule import`: each command does what it did under cron."""

import json
import re
import subprocess

import pytest
from typer.testing import CliRunner

from midwatch.cli.main import app
from midwatch.model.taskfile.parse import parse_task_file

CRONTAB = """\
# m h dom mon dow command
MAILTO=ops@acme.test

# Nightly backup
30 2 * * Mon-FRI\t/usr/local/bin/backup.sh --to s3 >> ~/backup.log 2>&1
@hourly cd /srv/app && php artisan.php && curl -fsS https://Ping.Acme.test/ü
CRON_TZ=Asia/Tokyo
  */5 * * * * flock -n /tmp/b.lock /usr/local/bin/backup.sh
@reboot /usr/bin/tunnel
0 0 30 2 * never
export A=1
0 3 * * *
"""


@pytest.fixture
def run(tmp_path):
    def run(content, *options, name="crontab"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        arguments = ["schedule", "import", str(path), "--timezone", "Europe/Berlin", *options]
        return CliRunner().invoke(app, arguments)

    return run


def specs(result):
    return {name: entry.spec for name, entry in parse_task_file(result.stdout, "out").items()}


def test_a_crontab_becomes_a_task_file_and_each_line_left_out_is_named(run):
    result = run(CRONTAB)
    tasks = specs(result)
    assert [(name, task.schedule, task.timezone) for name, task in tasks.items()] == [
        ("backup", "30 2 * * Mon-FRI", "Europe/Berlin"),
        ("artisan", "@hourly", "Europe/Berlin"),
        ("backup-2", "*/5 * * * *", "Asia/Tokyo"),
    ]
    assert tasks["backup"].env["HOME"] == "/workspace"
    assert tasks["artisan"].allow == ("ping.acme.test",)
    assert tasks["backup-2"].env["TZ"] == "Europe/Berlin"
    assert "  # Nightly backup\n  backup:" in result.stdout
    assert "line 2: Output is kept" in result.stderr
    assert "line 5: The sandbox does not see this machine's /usr/local/bin/" in result.stderr
    assert "line 9, LEFT OUT: @reboot /usr/bin/tunnel" in result.stderr
    left_out = json.loads(run(CRONTAB, "--json").stdout)["left_out"]
    assert [remark["line"] for remark in left_out] == [9, 10, 11, 12]


@pytest.mark.parametrize(
    ("settings", "command", "output"),
    [
        ("", "false | cat; false; echo goes on", "goes on\n"),
        ("", "echo $0", "/bin/sh\n"),
        ("SHELL=/bin/bash", "echo {1,2} $0", "1 2 /bin/bash\n"),
        ("", r"date -ud @0 +\%Y-\%m", "1970-01\n"),
        ("", r"cat%Dear you,%%100\% a\b $HOME", "Dear you,\n\n100% a\\b $HOME\n"),
        ("", "read a; read b; echo $b$a%1%2%", "21\n"),
        ("", r"printf '\%s\n' 'a\\b' 'c\d'", "a\\b\nc\\d\n"),
        ("", "echo one # two: [three]", "one\n"),
        ("A = $PATH:x # kept  \nB=' b '\n'C'=\"\"",
         'echo "$A|$B|${C-unset}"', "$PATH:x # kept| b |\n"),
        ("N=007\nOK=no\nV=null\nT=~", "echo $N $OK $V $T", "007 no null ~\n"),
        ("A=1\nA=2", "echo $A\nA=3", "2\n"),
        ("HOME=/usr", "pwd; cat%in", "/usr\nin\n"),
        ("", "A=b=c; echo $A '\u2028é\x1b'", "b=c \u2028é\x1b\n"),
    ],
)  # fmt: skip
def test_a_command_does_what_it_did_under_cron(run, settings, command, output):
    [task] = specs(run(f"{settings}\n0 3 * * * {command}")).values()
    env = {"PATH": "/usr/bin:/bin", **task.env}
    done = subprocess.run(task.argv, env=env, input=b"", capture_output=True, check=True)
    assert done.stdout.decode() == output


@pytest.mark.parametrize(
    ("text", "name", "options", "command"),
    [
        ("17 * * * *  root\tcd / && report", "copy", [], "cd / && report"),
        ("@daily deploy /opt/report", "cron.d/report", [], "/opt/report"),
        ("@daily deploy /opt/report", "copy", ["--system"], "/opt/report"),
        ("# m h dom mon dow user\tcommand\n@daily deploy report", "copy", [], "report"),
        ("@daily deploy /opt/report", "copy", [], "deploy /opt/report"),
        ("@daily root -b plot.C", "copy", ["--user"], "root -b plot.C"),
    ],
)
def test_a_system_crontabs_user_is_not_taken_for_the_command(run, text, name, options, command):
    result = run(text, *options, name=name)
    assert [task.argv[-1] for task in specs(result).values()] == [command]
    assert ("--system" in result.stderr) == command.startswith("deploy")


def test_jobs_under_an_unknown_zone_are_left_out_and_not_moved(run):
    result = run("CRON_TZ=Mars/Olympus\n@daily report\n")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "line 2, LEFT OUT" in result.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_crontab_saved_on_windows_reads_like_a_clean_one(run, encoding):
    saved = CRONTAB.replace("\n", " \r\n").rstrip().encode(encoding)
    assert run(saved).stdout == run(CRONTAB).stdout


@pytest.mark.parametrize(
    "fields",
    ["0 0 3 * * *", "*/10 * * * * *", "0 0 3 ? * MON-FRI", "0 3 * * * 2027", "0 0 3 * * 5L"],
)
def test_a_line_with_a_sixth_time_field_is_left_out(run, fields):
    result = run(f"{fields} root echo nightly\n0 3 * * * root 7z a x\n0 4 * * * root monit\n")
    assert "line 1, LEFT OUT" in result.stderr
    assert "seconds field" in result.stderr
    assert [task.argv[-1] for task in specs(result).values()] == ["7z a x", "monit"]


@pytest.mark.parametrize(
    ("crontab", "stdout", "stderr"),
    [
        ("@daily echo a >> /proc/1/fd/1 2>&1", "a\n", ""),
        ("@daily (echo a; echo b >&2) >/proc/1/fd/1 2>/proc/1/fd/2", "a\n", "b\n"),
        ("@daily (echo a; echo b >&2) >/dev/null 2>/proc/1/fd/1", "b\n", ""),
        ("@daily echo a | tee /proc/$(cat /run/crond.pid)/fd/1 | wc -l", "a\n1\n", ""),
        ("LOG=/dev/console\n@daily echo a >$LOG", "a\n", ""),
    ],
)
def test_output_for_a_containers_log_goes_to_the_runs_log(run, crontab, stdout, stderr):
    result = run(crontab)
    [task] = specs(result).values()
    assert "now goes to the run's log" in result.stderr
    assert not re.search("/proc|console", repr((task.argv, task.env)))
    done = subprocess.run(task.argv, env=task.env, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (stdout, stderr)
