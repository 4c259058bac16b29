import csv
import io
import re

import pytest

from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.writing import write_csv

pytestmark = pytest.mark.filterwarnings("ignore:table.csv")

ROWS = [("Vögel", "Pica, juvenile"), ("Vögel", "NA"), ("Käfer", "007"), ("Käfer", "it’s")]
PLAIN = 'group,species\nVögel,"Pica, juvenile"\nVögel,NA\nKäfer,007\nKäfer,it’s\n'
SEMICOLON = "group;species\nVögel;Pica, juvenile\nVögel;NA\nKäfer;007\nKäfer;it’s\n"
LINES = PLAIN.splitlines()

SAVED_AS = {
    "plain": PLAIN,
    "semicolon": SEMICOLON,
    "tab": SEMICOLON.replace(";", "\t"),
    "bom": PLAIN.encode("utf-8-sig"),
    "utf-16": SEMICOLON.replace(";", "\t").encode("utf-16"),
    "utf-16 big-endian with no bom": PLAIN.encode("utf-16-be"),
    "windows-1252": SEMICOLON.encode("cp1252"),
    "decomposed accents": PLAIN.replace("ö", "o\u0308", 1),
    "crlf": PLAIN.replace("\n", "\r\n"),
    "cr": PLAIN.replace("\n", "\r"),
    "doubled cr": PLAIN.replace("\n", "\r\r\n"),
    "no last newline": PLAIN.rstrip(),
    "title": "My taxonomy\n" + PLAIN,
    "padded title": "My taxonomy,\n,\n" + PLAIN,
    "title with a comma": "Birds, beetles\n\n" + PLAIN,
    "title with a year": "Field survey, 2024\n" + PLAIN,
    "title with commas over semicolons": "Birds, beetles, and more\n" + SEMICOLON,
    "caption": "Exported by:,Ann\n" + PLAIN,
    "comment": "# one, two, three\n" + PLAIN,
    "excel's separator line": "sep=;\n" + SEMICOLON,
    "empty rows": "\n" + PLAIN.replace("\nKäfer,007", "\n,\n \nKäfer,007") + ",\n\n",
    "empty row below the header": PLAIN.replace("\n", "\n\n", 1),
    "spaces": ' group , species\n Vögel\xa0, "Pica,  juvenile" \nVögel ,NA \nKäfer, 007\nKäfer,it’s\n',
    "header case": PLAIN.replace("group,species", "Group,SPECIES"),
    "empty columns": "".join(f",{line},,\n" for line in LINES),
    "row numbers": "".join(f"{number - 1 if number else ''},{line}\n" for number, line in enumerate(LINES)),
    "notes": "".join(f"{line},{'Notes' if not n else f'seen {n}x'}\n" for n, line in enumerate(LINES)),
    "two files joined": PLAIN + "\ufeff" + PLAIN,
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_every_way_of_saving_reads_the_same(write, form):
    hierarchy = Hierarchy.from_csv(write(SAVED_AS[form]))
    assert hierarchy.level_names == (("Group", "SPECIES") if form == "header case" else ("group", "species"))
    assert hierarchy.name_rows() == ROWS


def test_short_utf8_is_not_taken_for_windows_1252(write):
    assert Hierarchy.from_csv(write("a,b\npiña,cat\nÎle,Käfer\n猫,Île\n")).classes[0] == ("piña", "Île", "猫")


def test_one_column_may_hold_other_separators(write):
    assert Hierarchy.from_csv(write('class\na;b\n"c, d"\ne\n')).classes == (("a;b", "c, d", "e"),)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("group,species\n", "no rows below its header"),
        ("bird,crow\nbird,jay\n", "line 1 looks like data, not a header: 'bird' is also on line 2"),
        ("group,species\nbird,crow\nbird,jay\nbird,Pica, juvenile\n", "line 4: 3 cells"),
        ('group,species\nbird,"crow\nbird,jay\n', 'line 2: a quotation mark (") is never closed'),
        ("group,species\nbird,crow\n,jay\n", "line 3: 'group' is empty above 'jay'"),
        ("group,,species\nbird,corvid,crow\n", "column 2 has no name"),
        ("name,name\nbird,crow\n", "more than one column 'name'"),
        (PLAIN + "\nSource: my notebook\n", "line 7: 'Source: my notebook' stands alone"),
        ("bird,flock\ncrow,bird\njay,bird\nant,insect\nbee,insect\n", "coarsest first"),
        (b"PK\x03\x04\x14\x00\x06\x00\x08\x00", "Save it as 'CSV UTF-8'"),
    ],
)
def test_a_doubtful_file_is_refused_with_its_cause(write, content, cause):
    with pytest.raises(UsageError, match=re.escape(cause)):
        Hierarchy.from_csv(write(content))


def test_a_missing_file_is_a_usage_error(tmp_path):
    with pytest.raises(UsageError, match=r"cannot read .*absent\.csv"):
        Hierarchy.from_csv(tmp_path / "absent.csv")


def test_levels_choose_and_order_the_columns(write):
    path = write("species,habitat,group\ncrow,town,bird\nant,wood,insect\n")
    assert Hierarchy.from_csv(path, levels=["Group", "species"]).name_rows() == [
        ("bird", "crow"),
        ("insect", "ant"),
    ]
    with pytest.raises(UsageError, match="no column 'genus'; its columns are species, habitat, group"):
        Hierarchy.from_csv(path, levels=["genus"])


def test_written_text_stays_text_and_numbers_stay_numbers():
    risky = ["=1+1", "+x", "-x", "-1+1", "@SUM(A1)", " =x", "\t=x", "＝1"]
    harmless = [
        "cat",
        "007",
        "1-2",
        "-5",
        "+0.5",
        "-",
        "1e3",
        "TRUE",
        "'quoted",
        'a, "b"',
        "two\nlines",
        "猫",
    ]
    stream = io.StringIO()
    write_csv(stream, ["=name", "score"], [[text, -0.5] for text in risky + harmless] + [["x;=1", None]])
    header, *rows = csv.reader(io.StringIO(stream.getvalue()))
    assert header == ["'=name", "score"]
    assert [row[0] for row in rows[:-1]] == [f"'{text}" for text in risky] + harmless
    assert {row[1] for row in rows[:-1]} == {"-0.5"}
    assert stream.getvalue().endswith('\n"x;=1",""\n')
