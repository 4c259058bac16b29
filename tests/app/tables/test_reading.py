"""A doubtful file gives the right tree, or a note or a refusal that names the option which settles it."""

import re
import zipfile

import openpyxl
import pytest

from hcapsnet.errors import UsageError
from hcapsnet.hierarchy import Hierarchy
from hcapsnet.tables.options import TableOptions
from hcapsnet.tables.paths import read_paths

BODY = "fungus,morel\nanimal,bird\nanimal,cat\nplant,oak\nplant,ash\n"
TABLE = "group,species\n" + BODY
PATHS = BODY.replace(",", "/").split()
DEEP = ["animal/bird/robin", "animal/bird/wren", "animal/fish/trout"]


@pytest.fixture
def read(write):
    """The paths as a/b/c, and the notes in one text."""

    def read(content, **options):
        path = write(content) if isinstance(content, str | bytes) else content
        table = read_paths(path, TableOptions(**options))
        return ["/".join(filter(None, row.cells)) for row in table.rows], " ".join(table.notes)

    return read


@pytest.fixture
def refusal(read):
    def refusal(content, **options):
        with pytest.raises(UsageError) as caught:
            read(content, **options)
        return str(caught.value)

    return refusal


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1251", ["животное/птица", "животное/кот", "растение/дуб"]),
        ("gbk", ["动物/鸟", "动物/猫", "植物/橡树"]),
        ("cp1250", ["zwierzę/żółw", "roślina/dąb"]),
        ("cp1252", ["fruta/limão", "fruta/maçã", "bebida/café"]),
        ("cp1252", ["Äpfel/piña", "Äpfel/blåbær", "Île/æøå"]),
    ],
)
def test_a_code_page_is_detected_and_its_names_are_shown(read, refusal, encoding, names):
    content = ("group,species\n" + "\n".join(names).replace("/", ",")).encode(encoding)
    paths, note = read(content)
    assert paths == names
    assert "--encoding" in note and paths[0].split("/")[1] in note
    assert read(content, encoding=encoding) == (names, "")
    assert "is not utf-8 text" in refusal(content, encoding="utf-8")


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("shift_jis", ["犬", "鳥", "魚"]),
        ("mac_roman", ["café", "thé", "crème"]),
        ("cp1254", ["kuş", "balık"]),
    ],
)
def test_names_that_are_too_short_to_detect_are_shown_and_the_flag_settles_them(read, encoding, names):
    content = "\n".join(["class", *names]).encode(encoding)
    guessed, note = read(content)
    assert "--encoding" in note and all(name in note for name in guessed)
    assert read(content, encoding=encoding) == (names, "")


def test_an_unknown_encoding_is_refused(refusal):
    assert "--encoding must be" in refusal(TABLE, encoding="polish")


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (TABLE, ""),
        ("Group:,Species:\n" + BODY, ""),
        (f"```csv\n{TABLE}```\n", ""),
        ("| group | species |\n|---|---|\n" + "".join(f"|{path.replace('/', '|')}|\n" for path in PATHS), ""),
        ("# group,species\n" + BODY, ""),
        ("group,2024\n" + BODY, ""),
        ("Gruppe:,Art:\n" + BODY, "line 1 was read as the header"),
        ("Taxonomy,v2\n" + TABLE, "line 2 was read as the header"),
        ("Taxonomy,draft\n" + TABLE, "line 2 was read as the header"),
        ("Taxonomy,draft\nMade:,today\n" + TABLE, "line 3 was read as the header"),
        ("Species,2024\nBy:,Ann\n" + TABLE, "line 3 was read as the header"),
        (TABLE + "Total,5\n", "line 7 (Total)"),
        (TABLE + "\nTotal: 5 species\n", "line 8 (Total: 5 species)"),
        (TABLE + "Grand total,=COUNTA(B2:B6)\n", "line 7 (Grand total)"),
        (TABLE.replace("plant,oak", "animal Total,2\n# plants\nplant,oak"), "line 5 (animal Total), line 6"),
    ],
)
def test_titles_and_totals_cost_no_class_and_add_none(read, content, note):
    paths, notes = read(content)
    assert paths == PATHS and note in notes and bool(note) == bool(notes)


def test_a_colon_is_no_part_of_a_levels_name(write):
    assert Hierarchy.from_csv(write("Group:,Species:\n" + BODY)).level_names == ("Group", "Species")


def test_a_header_of_unknown_words_is_pointed_out(read, write):
    assert "line 1 was read as the header (fungus, morel)" in read(BODY)[1]
    content = "Taxonomie,Entwurf\nGruppe,Art\n" + BODY
    with pytest.warns(UserWarning, match="--header-line"):
        Hierarchy.from_csv(write(content))
    assert read(content, header_line=2) == (PATHS, "")


@pytest.mark.parametrize(
    ("content", "paths"),
    [
        ("garment type\ntop\nskirt\n", ["top", "skirt"]),
        ("Species, 2024\nhabitat,bird\nwood,owl\nsea,gull\n", ["wood/owl", "sea/gull"]),
        ("Family:,Rosaceae\nGattung,Art\nRosa,canina\nMalus,fusca\n", ["Rosa/canina", "Malus/fusca"]),
        ("V1,V2\nwood,owl\nsea,gull\n", ["wood/owl", "sea/gull"]),
    ],
)
def test_a_familiar_word_alone_does_not_move_the_header(read, content, paths):
    assert read(content)[0] == paths


@pytest.mark.parametrize("start", ["BMI", "MZ model", "ID3", "OTTO", "PAR1"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_a_table_may_start_like_a_binary_format(read, start, encoding):
    assert read(f"{start},kind\nlow,Käfer\nhigh,b\n".encode(encoding))[0] == ["low/Käfer", "high/b"]


def test_a_class_may_be_called_total(read):
    paths, note = read("brand,model\nShell,V-Power\nTotal,Excellium\n")
    assert paths == ["Shell/V-Power", "Total/Excellium"] and "line 3 (Total) was read as data" in note
    assert read("brand,model\nTotal,95\nTotal,98\n") == (["Total/95", "Total/98"], "")


def test_ids_and_files_beside_the_names_are_no_levels(read, refusal):
    header = "Class Name (str),Class ID (int),Coarse Class Name (str),Coarse Class ID (int),Icon Path (str)\n"
    rows = [(f"kind{n}", f"group{min(n, 42)}") for n in range(81)]
    content = header + "".join(f"{k},{k[4:]},{g},{g[5:]},/icons/{k}.jpg\n" for k, g in rows)
    assert read(content)[0] == [f"{group}/{kind}" for kind, group in rows]
    message = refusal(content.replace("Class Name", "Name"))
    assert "'name (str)' has 81 classes, but 'coarse name (str)' below it has only 43" in message


def test_an_empty_cell_is_a_skipped_rank_or_the_cell_above(read, refusal):
    merged = "order,family,genus\nDiptera,Culicidae,Aedes\n,,Culex\n,Muscidae,\nOdonata,,\n"
    skipped = "order,family,genus\nDiptera,Culicidae,Aedes\nDiptera,,Incerta\nOdonata,,Alia\n"
    for content in (merged, skipped):
        assert re.search(
            "line . .*--empty-cells above .*--empty-cells skipped", refusal(content).replace(":", "")
        )
    assert read(merged, empty_cells="above")[0] == [
        "Diptera/Culicidae/Aedes",
        "Diptera/Culicidae/Culex",
        "Diptera/Muscidae",
        "Odonata",
    ]
    assert read(skipped, empty_cells="skipped")[0][1:] == [
        "Diptera/Diptera (no family)/Incerta",
        "Odonata/Odonata (no family)/Alia",
    ]
    assert "line 4" in refusal(skipped, empty_cells="above")  # Culicidae is no family of Odonata


def test_a_word_for_nothing_is_a_class_in_one_place_only(read, refusal):
    content = "order,family,genus\nDiptera,Culicidae,Aedes\nColeoptera,Carabidae,NA\n"
    paths, note = read(content)
    assert paths[1] == "Coleoptera/Carabidae/NA" and "--missing=NA" in note
    for more in ("Diptera,Muscidae,NA\n", "Odonata,NA,\n", "Odonata,null,\n"):
        assert re.search(r"line 4 .*--missing=NA", refusal(content + more))
        assert read(content + more, missing="NA,null")[0][1] == "Coleoptera/Carabidae"
    assert read(content + "Odonata,null,\n", trust_labels=True)[0][2] == "Odonata/null"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("\n".join(DEEP).replace("/", ","), {"header_line": 0}),
        ("\n".join(DEEP).replace("/", " > "), {}),
        ("\n".join(DEEP).replace("/", "-"), {"lineage_separator": "-"}),
        ("category-path\n" + "\n".join(DEEP).replace("/", "-"), {"lineage_separator": "-"}),
    ],
)
@pytest.mark.filterwarnings("ignore:table.csv")
def test_a_table_without_a_header_keeps_its_first_row(write, content, options):
    hierarchy = Hierarchy.from_csv(write(content), **options)
    assert list(map("/".join, hierarchy.name_rows())) == DEEP
    assert hierarchy.level_names == ("coarse", "medium", "fine")


EDGES = "animal,bird\nbird,robin\nbird,wren\nanimal,fish\nfish,trout\n"


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("parent,child\n" + EDGES, {}),
        ("from,to\n" + EDGES, {"parent_column": "From", "header_line": 1}),
        ("name,parent\nanimal,\nrobin,bird\nbird,animal\nwren,bird\nfish,animal\ntrout,fish\n", {}),
        ("id,name,parent_id\n1,animal,0\n2,bird,1\n3,robin,2\n4,wren,2\n5,fish,1\n6,trout,5\n", {}),
        ("lineage\n" + "\n".join(DEEP).replace("/", " > "), {}),
        ("sep=;\nlineage\n" + "\n".join(DEEP).replace("/", ">"), {}),
        ("lineage\n" + "\n".join(DEEP), {"lineage_separator": "/"}),
        ("lineage\n" + "\n".join(DEEP).replace("/", "; "), {"lineage_separator": ";"}),
    ],
)
def test_lists_of_parents_and_lineages_give_the_tree(read, content, options):
    assert read(content, **options) == (DEEP, "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("from,to\n" + EDGES, "--parent-column from"),
        ("parent,child\n" + EDGES + "trout,animal\n", "its own ancestor"),
        ("parent,child\n" + EDGES + "fish,wren\n", "'wren' is under 'bird' (line 4) and 'fish' (line 7)"),
        ("id,name,parent_id\n1,animal,\n2,bird,1\n3,robin,9\n", "line 4: no row has the id '9'"),
        ("lineage\n" + "\n".join(DEEP), "--lineage-separator /"),
        ("lineage\n" + "\n".join(DEEP).replace("/", ";"), "--lineage-separator"),
        (
            "name,lineage\nrobin,animal > bird\nwren,animal > bird\n",
            "--levels lineage --lineage-separator '>'",
        ),
        ("class\nanimal\n  bird\n  cat\nplant\n  oak\n  ash\n", "indented list"),
    ],
)
def test_other_forms_are_never_read_as_levels(refusal, content, cause):
    assert cause in refusal(content)


@pytest.mark.parametrize("header", ["coarse,fine", "dept,aisle", "parent,child"])
def test_numbered_classes_are_no_list_of_parents(read, header):
    assert read(f"{header}\n0,0\n0,1\n1,2\n1,3\n")[0] == ["0/0", "0/1", "1/2", "1/3"]


def test_a_name_may_hold_a_separator(read):
    for names in (
        ["T-shirt/top", "coat", "bag"],
        ["1/2", "1/4", "3/4"],
        [">5 mm", "<5 mm"],
        ["age > 60", "age < 60"],
        ["Apple - scab", "Apple - healthy"],
        ["sign:stop", "sign:yield"],
    ):
        assert read("class\n" + "\n".join(names)) == (names, "")
    assert read("class\n" + "\n".join(DEEP), levels="class") == (DEEP, "")


def test_workbooks_keep_merged_cells_and_numbers_and_ask_for_a_sheet(read, refusal, tmp_path, write):
    book, path = openpyxl.Workbook(), tmp_path / "taxonomy.XLSX"
    for row in (["My list"], [], ["Group", "Species"], ["animal", "bird"], [None, 7], ["plant", "007"]):
        book.active.append(row)
    book.active.merge_cells("A4:A5")
    book.create_sheet("empty")
    book.save(path)
    expected = (["animal/bird", "animal/7", "plant/007"], "")
    assert read(path) == expected
    book.create_sheet("about").append(["made by Ann"])
    book.save(path)
    assert "'Sheet', 'about' with --sheet" in refusal(path)
    assert read(path, sheet="Sheet") == expected
    assert "is not a workbook" in refusal(write(TABLE, "text.xlsx"))


def test_a_workbooks_errors_are_named_and_its_zeros_kept(read, refusal, tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "codes.xlsx"
    for row in (["group", "kind", "notes"], ["agent", 7, "#REF!"], ["agent", "#N/A"]):
        book.active.append(row)
    book.active["B2"].number_format = "000"
    book.save(path)
    assert "line 3 ('#N/A' under 'kind')" in refusal(path)
    assert read(path, missing="#N/A")[0] == ["agent/007", "agent"]
    assert read(path, literal=True)[0] == ["agent/7", "agent"]


def test_a_binary_workbook_is_refused_where_a_cell_may_hold_an_error(read, refusal, tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "codes.xls"  # calamine tells the format by the content
    for row in (["group", "kind"], ["agent", "spy"]):
        book.active.append(row)
    book.save(path)
    assert read(path) == (["agent/spy"], "")
    book.active.append(["clerk", "#N/A"])
    book.save(path)
    assert re.search("line 3 .*#N/A.*--literal", refusal(path))
    assert read(path, literal=True)[0] == ["agent/spy", "clerk"]


def test_an_ods_file_is_read_as_it_is_shown(read, refusal, tmp_path):
    def cell(text, more='office:value-type="string"'):
        return f"<table:table-cell {more}><text:p>{text}</text:p></table:table-cell>"

    rows = [
        cell("group") + cell("kind"),
        cell("animal", 'office:value-type="string" table:number-rows-spanned="2"') + cell("cat"),
        "<table:covered-table-cell/>" + cell("007", 'office:value-type="float" office:value="7"'),
        cell("plant") + cell("#N/A", 'office:value-type="string" office:string-value=""'),
    ]
    spaces = (
        f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text")
    )
    with zipfile.ZipFile(path := tmp_path / "taxonomy.ods", "w") as file:
        file.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        file.writestr("META-INF/manifest.xml", "<manifest/>")
        file.writestr(
            "content.xml",
            f"<office:document-content {' '.join(spaces)}><office:body><office:spreadsheet>"
            '<table:table table:name="Sheet1">'
            + "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
            + "</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    assert "line 4 ('#N/A' under 'kind')" in refusal(path)
    assert read(path, missing="#N/A") == (["animal/cat", "animal/007", "plant"], "")


def test_a_refusal_of_a_huge_file_keeps_its_advice_and_a_bounded_length(refusal):
    message = refusal("group,species\n" + "".join(f"g{n // 50},s{n % 400}\n" for n in range(5000)))
    assert len(message) < 1500 and "and 395 more" in message and "--repeated-names" in message
