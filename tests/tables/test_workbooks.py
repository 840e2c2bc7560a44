"""All four kinds of workbook, with cells far from the table. Read as they are, most would abort the process."""

import struct
import zipfile
from contextlib import nullcontext

import openpyxl
import pytest
import xlwt

import flatgrad as fg
from flatgrad.tables.reading.options import TableOptions
from flatgrad.tables.reading.table import Table
from flatgrad.tables.reading.workbooks.book import Workbook

ROWS = [["a", "b", "y"], *([n * 7 % 13, f"k{n % 5}", n + 0.5] for n in range(40))]
TABLE = {(row, column): value for row, cells in enumerate(ROWS) for column, value in enumerate(cells)}


def xlsx(path, sheets):
    (book := openpyxl.Workbook()).remove(book.active)
    for name, cells in sheets.items():
        sheet = book.create_sheet(name)
        for (row, column), value in cells.items():
            sheet.cell(row + 1, column + 1, value)
    book.save(path)


def xls(path, sheets):
    book = xlwt.Workbook()
    for name, cells in sheets.items():
        sheet = book.add_sheet(name)
        for place, value in cells.items():
            sheet.write(*place, value)
    book.save(path)


def zipped(path, entries):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


def by_row(cells):
    rows = {}
    for (row, column), value in sorted(cells.items()):
        rows.setdefault(row, {})[column] = value
    return rows


def ods_of(path, tables):
    spaces = " ".join(f'xmlns:{n}="urn:oasis:names:tc:opendocument:xmlns:{n}:1.0"' for n in ("office", "table", "text"))
    body = f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    content = f"<office:document-content {spaces}>{body}</office:document-content>"
    kind = "application/vnd.oasis.opendocument.spreadsheet"
    zipped(path, {"mimetype": kind, "META-INF/manifest.xml": "<manifest/>", "content.xml": content})


def ods(path, sheets):
    xml = ""
    for name, cells in sheets.items():
        xml, next_row = xml + f'<table:table table:name="{name}">', 0
        for row, values in by_row(cells).items():
            if gap := row - next_row:
                xml += f'<table:table-row table:number-rows-repeated="{gap}"><table:table-cell/></table:table-row>'
            xml, next_row, next_column = xml + "<table:table-row>", row + 1, 0
            for column, value in values.items():
                if gap := column - next_column:
                    xml += f'<table:table-cell table:number-columns-repeated="{gap}"/>'
                kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
                xml += f"<table:table-cell office:value-type={kind}><text:p>{value}</text:p></table:table-cell>"
                next_column = column + 1
            xml += "</table:table-row>"
        xml += "</table:table>"
    ods_of(path, xml)


def xlsb(path, sheets):
    def record(kind, content=b""):
        return bytes([kind] if kind < 128 else [kind & 127 | 128, kind >> 7]) + bytes([len(content)]) + content

    def text(value):
        return struct.pack("<I", len(value)) + value.encode("utf-16-le")

    entries, listed, links = {}, b"", ""
    for n, (name, cells) in enumerate(sheets.items()):
        listed += record(156, struct.pack("<II", 0, n + 1) + text(f"rId{n}") + text(name))
        links += f'<Relationship Id="rId{n}" Type="x/worksheet" Target="worksheets/sheet{n}.bin"/>'
        size = struct.pack("<4I", 0, max(row for row, _ in cells), 0, max(column for _, column in cells))
        part = record(129) + record(148, size) + record(145)
        for row, values in by_row(cells).items():
            part += record(0, struct.pack("<I13x", row))
            for column, value in values.items():
                kind, content = (6, text(value)) if isinstance(value, str) else (5, struct.pack("<d", value))
                part += record(kind, struct.pack("<II", column, 0) + content)
        entries[f"xl/worksheets/sheet{n}.bin"] = part + record(146) + record(130)
    entries["xl/workbook.bin"] = record(131) + record(143) + listed + record(144) + record(157) + record(132)
    entries["xl/_rels/workbook.bin.rels"] = f"<Relationships>{links}</Relationships>"
    main = "http://schemas.openxmlformats.org/officeDocument/2006/relationships/officeDocument"
    entries["_rels/.rels"] = (
        f'<Relationships><Relationship Id="r" Type="{main}" Target="xl/workbook.bin"/></Relationships>'
    )
    zipped(path, entries)


@pytest.fixture(params=[xlsx, xls, ods, xlsb])
def saved(request, tmp_path):
    def save(**sheets):
        request.param(path := tmp_path / f"book.{request.param.__name__}", sheets)
        return path

    save.last, save.last_name = ((65535, 255), "IV65536") if request.param is xls else ((1048575, 16383), "XFD1048576")
    return save


def content(path, **options):
    table = Table(path, TableOptions(**options))
    (chunk,) = table.chunks()
    return [
        table.names,
        *([int(a), b, float(y)] for a, b, y in zip(*map(chunk.text, range(3)), strict=True)),
    ], chunk.rows.tolist()


def test_stray_cells_are_skipped_by_name(saved):
    row, column = saved.last
    path = saved(data=TABLE | {(5, column): 7, (row - 9, 2): 1.5, saved.last: "x"})
    with pytest.warns(fg.FlatgradWarning, match=f"{saved.last_name}.* far from the table"):
        assert content(path) == (ROWS, list(range(2, 42)))


def test_stray_cells_do_not_make_a_sheet_the_largest(saved):
    path = saved(notes={(0, 0): "a", saved.last: "x"}, data=TABLE)
    with pytest.warns(fg.FlatgradWarning, match="the largest sheet, 'data'"):
        assert content(path)[0] == ROWS


def test_an_example_far_below_the_others_is_kept(saved):
    path = saved(data=TABLE | {(5000, 0): 1, (5000, 1): "k1", (5000, 2): 2.5})
    assert content(path) == ([*ROWS, [1, "k1", 2.5]], [*range(2, 42), 5001])


def test_scattered_cells_are_refused(saved):
    path = saved(data={(n * (saved.last[0] // 255), n * (saved.last[1] // 255)): n for n in range(256)})
    with pytest.raises(fg.FormatError, match=r"fills 256\..*cells_per_value"):
        Table(path)


@pytest.mark.parametrize("place", [(20, 4), (30, 25), (500, 30)])
def test_a_cell_to_the_right_of_the_table_is_no_column(tmp_path, place):
    xlsx(path := tmp_path / "t.xlsx", {"data": TABLE | {place: 7}})
    with pytest.warns(fg.FlatgradWarning, match=f"right of the table in row {place[0] + 1}"):
        assert content(path)[0] == ROWS


def test_a_named_column_beyond_a_gap_is_kept(tmp_path):
    xlsx(path := tmp_path / "t.xlsx", {"data": TABLE | {(0, 4): "remark", (20, 4): "late"}})
    assert Table(path).names[-1] == "remark"


def test_a_lone_far_cell_on_another_sheet_is_no_obstacle(saved):
    assert content(saved(notes={saved.last: "x"}, data=TABLE))[0] == ROWS


@pytest.mark.parametrize("write", [xlsx, xls])
def test_a_shared_text_counts_for_each_cell_that_shows_it(tmp_path, write):
    """The texts before it are long enough to be cut over several records of an xls file."""
    before, limits = ["é" * 9000, "Ж" * 9000, "short"], fg.Limits(unpacked_bytes=10**6)
    for repeated, is_refused in (("x" * 30_000, True), ("y", False)):
        texts = [*before, *[repeated] * 2000, "z" * 30_000]
        write(path := tmp_path / f"t.{write.__name__}", {"data": {(row, 0): text for row, text in enumerate(texts)}})
        with pytest.raises(fg.FormatError, match="compression_ratio") if is_refused else nullcontext():
            Workbook(path, None, limits)


@pytest.mark.parametrize(
    ("repeats", "text"), [(1, '<text:s text:c="2000000000"/>'), (16000, "x" * 10**5)], ids=range(2)
)
def test_text_that_an_ods_file_only_counts_is_bounded(tmp_path, repeats, text):
    start = f'<table:table-cell table:number-columns-repeated="{repeats}" office:value-type="string">'
    row = f"<table:table-row>{start}<text:p>{text}</text:p></table:table-cell></table:table-row>"
    ods_of(tmp_path / "t.ods", f'<table:table table:name="s">{row}</table:table>')
    with pytest.raises(fg.FormatError, match="compression_ratio"):
        Table(tmp_path / "t.ods")


def test_a_cut_workbook_is_refused(saved):
    (path := saved(data=TABLE)).write_bytes(path.read_bytes()[:700])
    with pytest.raises(fg.FormatError, match="cannot be read as a workbook"):
        Table(path)


def test_a_panic_of_the_reader_is_a_refusal(tmp_path):
    xlsb(path := tmp_path / "t.xlsb", {"data": TABLE})
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name).replace(b"rId0", b"rId9") for name in archive.namelist()}
    zipped(path, entries)
    with pytest.raises(fg.FormatError, match="cannot be read as a workbook"):
        Table(path)


def test_one_value_repeated_over_a_whole_sheet_is_refused(tmp_path):
    cell = '<table:table-cell table:number-columns-repeated="16384" office:value-type="float" office:value="1"/>'
    row = f'<table:table-row table:number-rows-repeated="1048576">{cell}</table:table-row>'
    ods_of(tmp_path / "t.ods", f'<table:table table:name="s">{row}</table:table>')
    with pytest.raises(fg.FormatError, match="cells_per_value"):
        Table(tmp_path / "t.ods")


@pytest.mark.parametrize(
    "stray",
    [
        "<row r='1048576'><c t='n' r='xfd1048576'><v>1</v></c></row>",
        f'<row r="1048576">{"<c/>" * 9000}<c><v>1</v></c></row>',
    ],
    ids=["other quotes", "no names"],
)
def test_a_stray_cell_is_found_however_it_is_written(tmp_path, stray):
    xlsx(path := tmp_path / "t.xlsx", {"data": TABLE})
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name).decode() for name in archive.namelist()}
    zipped(path, {name: xml.replace("</sheetData>", stray + "</sheetData>") for name, xml in entries.items()})
    with pytest.warns(fg.FlatgradWarning, match="1048576.* far from the table"):
        assert content(path)[0] == ROWS
