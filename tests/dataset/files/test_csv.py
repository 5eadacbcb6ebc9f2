import csv
import gzip
import json
import logging
import pickle

import numpy as np
import pytest

import feedline as fl
from feedline.formats.csv import format as csv_files

assert_same = fl.testing.assert_same

CLEAN = 'id,name,price,zip\n1,Café Müller,1234.5,02134\n2,"Smith, J",,10001\n3,NA,-0.125,00501\n'
ROWS = [
    {"id": np.int64(1), "name": "Café Müller", "price": np.float64(1234.5), "zip": "02134"},
    {"id": np.int64(2), "name": "Smith, J", "price": None, "zip": "10001"},
    {"id": np.int64(3), "name": "NA", "price": np.float64(-0.125), "zip": "00501"},
]


def parted(delimiter):
    return CLEAN.replace(",", delimiter).replace(f"{delimiter} J", ", J")


@pytest.fixture
def write(tmp_path):
    def write(content, name="data.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


def until_error(ds, match):
    rows = []
    with pytest.raises(fl.DataLossError, match=match):
        rows.extend(ds)
    return rows


SAVED_AS = {
    "clean": CLEAN,
    "semicolons": parted(";"),
    "decimal commas": parted(";").replace(".", ","),
    "thousands points": parted(";").replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": parted(";").replace(".", ",").replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "tabs": parted("\t"),
    "bars": parted("|"),
    "spaces after commas": parted(", "),
    "spaces but not before quotes": parted(", ").replace(' "Smith', '"Smith'),
    "mark": "\ufeff" + CLEAN,
    "mark in gzip": gzip.compress(("\ufeff" + CLEAN).encode()),
    "utf-16": parted("\t").encode("utf-16"),
    "utf-16 with no mark": CLEAN.encode("utf-16-be"),
    "cp1252": CLEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "cr cr lf": CLEAN.replace("\n", "\r\r\n"),
    "no last line end": CLEAN[:-1],
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n  \n"),
    "empty rows": CLEAN.replace("\n", '\n,,,\n"","","",""\n'),
    "title": "Price list\n" + CLEAN,
    "title with a comma": "Prices, May\n\n" + CLEAN,
    "padded title": "Price list,,,\nExported,2024-05-01,,\n,,,\n" + CLEAN,
    "comments": "# made by x, y and z\n" + CLEAN,
    "separator line": "sep=;\n" + parted(";"),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "only rows end with a delimiter": CLEAN.replace("\n", ",\n").replace("zip,", "zip"),
    "all rows but the last do": CLEAN.replace("\n", ",,\n").replace("zip,,", "zip").replace("00501,,", "00501"),
    "only the header does": CLEAN.replace("zip", "zip,"),
    "titled, and rows do": "Price list\n" + CLEAN.replace("\n", ",\n").replace("zip,", "zip"),
    "cr and a last lf": CLEAN.replace("\n", "\r", 3),
    "lf and then cr": CLEAN.replace("\n", "\r").replace("\r", "\n", 2),
    "cr and crlf in utf-16": parted(";").replace("\n", "\r", 1).replace("\n", "\r\n").encode("utf-16"),
    "typographic minus": CLEAN.replace("-", "\u2212"),
}


@pytest.mark.parametrize("content", SAVED_AS.values(), ids=SAVED_AS)
def test_files_as_people_save_them(write, content):
    ds = fl.CsvDataset(write(content))
    assert_same(list(ds), ROWS)
    assert ds.output_types == {"id": np.int64, "name": str, "price": np.float64, "zip": str}
    fl.testing.assert_resumable(ds)


@pytest.mark.parametrize(
    ("content", "message", "options", "first"),
    [
        ("a;b\nx;1,234\n", "decimal=", {"decimal": ","}, {"a": "x", "b": 1.234}),
        ('a,b\nx,"1,234"\n', "decimal=", {"decimal": "."}, {"a": "x", "b": 1234}),
        ("1.5,2\n3.5,4\n", "header=True", {"column_names": ["a", "b"]}, {"a": 1.5, "b": 2}),
        ("a,b;c\nd,e;f\n", "field_delim", {"field_delim": ";"}, {"a,b": "d,e", "c": "f"}),
        ("tags\nx|y\nz|w\n", "field_delim", {"field_delim": ","}, {"tags": "x|y"}),
        ("who,,how much\na,b,c\nx,y,1\n", "skip_header_lines", {"skip_header_lines": 1}, {"a": "x", "b": "y", "c": 1}),
        ("a,a\n1,2\n", "column_names", {"header": True, "column_names": ["a", "b"]}, {"a": 1, "b": 2}),
        ("a\nШлюз\n".encode("cp1251"), "line 2.*encoding=", {"encoding": "cp1251"}, {"a": "Шлюз"}),
        ("a\nBiałystok\n".encode("cp1250"), "encoding=", {"encoding": "cp1250"}, {"a": "Białystok"}),
        ("a|b\nポ|表\n".encode("shift_jis"), "encoding=", {"encoding": "shift_jis"}, {"a": "ポ", "b": "表"}),
        ('a\tb\n1\t"x" y\n', "line 2.*use_quote_delim=False", {"use_quote_delim": False}, {"a": 1, "b": '"x" y'}),
        ('a\tb\n1\t"x\n2\ty\n', "line 2.*never closed", {"use_quote_delim": False}, {"a": 1, "b": '"x'}),
        ('a\tb\n1\t"x\n2\ty"\n3\t5" z\n', "line 2.*would join", {"use_quote_delim": False}, {"a": 1, "b": '"x'}),
    ],
)
def test_a_doubt_is_an_error_that_names_what_settles_it(write, content, message, options, first):
    path = write(content, "data.txt")
    assert until_error(fl.CsvDataset(path), message) == []
    assert next(iter(fl.CsvDataset(path, **options))) == first


def test_record_defaults_set_types_and_fill_gaps(write):
    path = write("1,2.5,a,7,true,x\n,,,8,0,NA\n")
    ds = fl.CsvDataset(path, [[-1], 0.5, ["none"], np.uint8, False, b"?"], na_value="NA")
    first = (np.int64(1), np.float32(2.5), "a", np.uint8(7), np.True_, b"x")
    assert_same(list(ds), [first, (np.int64(-1), np.float32(0.5), "none", np.uint8(8), np.False_, b"?")])
    assert ds.output_types == (np.int64, np.float32, str, np.uint8, np.bool_, bytes)
    assert until_error(fl.CsvDataset(path, [np.int32], select_cols=[0]), "line 2, column 0.*required") == [(1,)]


def test_columns_by_name(write):
    path = write(CLEAN)
    assert until_error(fl.CsvDataset(path, [0, "", 0.0, ""]), "line 1.*header=True") == []
    assert next(iter(fl.CsvDataset(path, [0, 0.0], header=True, select_cols=["zip", 0]))) == (2134, 1.0)
    rows = list(fl.CsvDataset(path, {"price": 0.0}, select_cols=["price", "name"], na_value=["NA"]))
    assert_same(rows[1:], [{"price": np.float32(0), "name": "Smith, J"}, {"price": np.float32(-0.125), "name": None}])
    for options in {"select_cols": ["cost"]}, {"record_defaults": {"cost": 0}}:
        with pytest.raises(fl.InvalidArgumentError, match=r"no column 'cost'.*'price'"):
            list(fl.CsvDataset(path, **options))


def test_headers_that_are_not_titles_or_data(write):
    assert list(fl.CsvDataset(write(",v\n0,a\n"))) == [{"column_0": 0, "v": "a"}]
    assert list(fl.CsvDataset(write("land,2019,2020\nx,1,2\n"))) == [{"land": "x", "2019": 1, "2020": 2}]
    assert until_error(fl.CsvDataset(write("a,b\nr,x,y\nr,z,w\n")), "line 2: it has 3 fields.*not 2") == []
    assert list(fl.CsvDataset(write("a,b\n"))) == list(fl.CsvDataset(write(""))) == []


def test_text_is_not_altered(write, caplog):
    path = write("a,b,c,d,e,f\nnull,007,1,12345678901234567890,+4930123456,nan\n" + "NA,1,0x1,1,1,inf\n")
    assert [list(row.values()) for row in fl.CsvDataset(path)] == list(csv.reader(path.read_text().split()))[1:]
    with caplog.at_level(logging.WARNING):
        assert next(iter(fl.CsvDataset(write("a\n1\n2\n3\n4\nn/a\n")))) == {"a": "1"}
        assert next(iter(fl.CsvDataset(write("a,b\n$1.50,2024-01-31\n($2),2024-02-01\n"))))["a"] == "$1.50"
    assert [record.args[1] for record in caplog.records] == ["n/a", "$1.50"]


@pytest.mark.parametrize("late", ["1.5", "007", "NA", "0x10", "9" * 5000])
def test_a_later_value_that_does_not_fit_is_named(write, monkeypatch, late):
    monkeypatch.setattr(csv_files, "SAMPLE_BYTES", 20)
    path = write("n,s\n" + '1,"x\ny"\n' * 10 + f"{late},z\n2,w\n")
    assert len(until_error(fl.CsvDataset(path), rf"data.csv, line 22, column 'n': '{late[:9]}.*int64")) == 10
    skipping = fl.CsvDataset(path, on_corrupt="skip", with_keys=True)
    with iter(skipping) as rows:
        assert [key for key, _ in rows][-2:] == [f"{path}:10", f"{path}:12"]
        assert sum(stage["dropped"] for stage in rows.stats()) == 1
    fl.testing.assert_resumable(skipping)


def test_types_come_from_the_first_file_with_rows_in_any_order_of_reading(write, tmp_path):
    for name, content in enumerate(["", "a,b\n", "a,b\n1.5,x\n", "b;a\n7;2\n"]):
        write(content, f"{name}.csv")
    for seed in range(4):
        ds = fl.CsvDataset(fl.Dataset.list_files(tmp_path, seed=seed), num_parallel_reads=2)
        rows = sorted(pickle.loads(pickle.dumps(ds)), key=lambda row: row["a"])
        assert_same(rows, [{"a": np.float64(1.5), "b": "x"}, {"a": np.float64(2), "b": "7"}])
    fl.testing.assert_resumable(ds.shuffle(3, seed=1).repeat(2))
    write("a,b,c\n1,2,3\n", "4.csv")
    assert len(until_error(fl.CsvDataset(tmp_path), "4.csv, line 1: .*'c'.*select_cols")) == 2


def test_filenames_may_be_fed(write):
    names = fl.placeholder(str)
    rows = fl.CsvDataset(names).make_initializable_iterator()
    for content, expected in ("a\n1\n", {"a": 1}), ("b\nx\n", {"b": "x"}):
        rows.initialize({names: str(write(content))})
        assert list(rows) == [expected]


@pytest.mark.filterwarnings("ignore:.* has missing values")
def test_a_batch_is_numeric_unless_it_holds_a_gap(write):
    batches = [batch["price"] for batch in fl.CsvDataset(write(CLEAN)).batch(2)]
    assert (batches[0].tolist(), batches[0].dtype, batches[1].dtype) == ([1234.5, None], object, np.float64)


def test_many_blocks_resume_exactly(write):
    path = write("n,s\n" + "".join(f'{n},"{n}\n{"x" * 50}"\n' for n in range(40_000)))
    ds = fl.CsvDataset(path).shuffle(1000, seed=0).batch(3000)
    batches = list(ds._elements())
    assert sorted(np.concatenate([batch["n"] for batch in batches])) == list(range(40_000))
    with ds._elements() as first, ds._elements() as second:
        for _ in range(9):
            next(first)
        second.load_state_dict(json.loads(json.dumps(first.state_dict())))
        assert_same(list(second), batches[9:])


def test_a_cut_gzip_file_raises_after_its_whole_rows(write):
    path = write(gzip.compress(("a,b\n" + "".join(f"{n},{n}\n" for n in range(5000))).encode())[:-500])
    rows = until_error(fl.CsvDataset(path), "cut short")
    assert 1000 < len(rows) < 5000
    assert rows == [{"a": n, "b": n} for n in range(len(rows))]


def test_a_changed_option_refuses_the_checkpoint(write):
    path = write("1,2\n")
    with pytest.raises(fl.CheckpointError, match="record_defaults"):
        iter(fl.CsvDataset(path, [0, 0.0])).load_state_dict(iter(fl.CsvDataset(path, [0, 0])).state_dict())


@pytest.mark.parametrize(
    "options",
    [
        {"record_defaults": []},
        {"record_defaults": [[1, 2]]},
        {"record_defaults": [None]},
        {"record_defaults": [0], "select_cols": [0, 1]},
        {"header": 0},
        {"field_delim": "::"},
        {"select_cols": "a"},
        {"select_cols": [-1]},
        {"decimal": ";"},
        {"thousands": ",", "decimal": ","},
        {"encoding": "nonsense"},
        {"max_record_bytes": 0},
    ],
)
def test_bad_arguments(write, options):
    with pytest.raises(fl.InvalidArgumentError, match=next(iter(options))):
        fl.CsvDataset(write(CLEAN), **options)


def test_decode_csv_names_the_line_and_keeps_the_rest(write):
    lines = fl.TextLineDataset(write("1,a\n" * 50 + "x,b\n" + "2\n" + '3,"c,d"\n'))
    decoded, rows = lines.decode_csv([0, ""]), []
    with pytest.raises(fl.InvalidArgumentError, match=r"data.csv, line 51: column 0.*'x'"):
        rows.extend(decoded)
    assert_same(rows, [(np.int64(1), "a")] * 50)
    assert list(decoded.ignore_errors())[50:] == [(3, "c,d")]
    fl.testing.assert_resumable(decoded.ignore_errors().skip(45))
    with pytest.raises(fl.InvalidArgumentError, match=r"column 1.*required"):
        fl.decode_csv("1,", [0, np.int64])


def test_the_csv_samples(samples):
    paths = sorted((samples / "csv" / "csvs").iterdir())
    assert paths
    for path in paths:
        with open(path, newline="", encoding="utf-8") as file:
            expected = list(csv.DictReader(file))
        assert list(fl.CsvDataset(path, dict.fromkeys(expected[0], ""))) == expected
        as_text = [{k: "" if v is None else str(v) for k, v in row.items()} for row in fl.CsvDataset(path)]
        assert as_text == expected


def test_the_sms_sample_never_comes_out_short(samples):
    path = samples / "sms" / "SMSSpamCollection"
    expected = [tuple(line.split("\t")) for line in path.read_text("utf-8").split("\n") if line]
    assert list(fl.CsvDataset(path, ["", ""], use_quote_delim=False)) == expected
    assert until_error(fl.CsvDataset(path, ["", ""]), "line 283.*use_quote_delim=False") == expected[:282]
    assert until_error(fl.CsvDataset(path, use_quote_delim=False), "looks like data") == []
    with iter(fl.CsvDataset(path, ["", ""], on_corrupt="skip")) as rows:
        assert len(list(rows)) + sum(stage["dropped"] for stage in rows.stats()) == len(expected) == 5574


@pytest.mark.parametrize("header", [None, True])
@pytest.mark.parametrize(
    ("content", "first"),
    [
        ("text,\nann,x\nbob,y\ncy,z\n", {"text": "ann", "column_1": "x"}),
        ("text,\nann,x\n", {"text": "ann", "column_1": "x"}),
        ("text,\nann,2019\nbob,2020\n", {"text": "ann", "column_1": 2019}),
        ("text,,\nann,x,\nbob,y,1\n", {"text": "ann", "column_1": "x", "column_2": None}),
    ],
)
def test_a_header_with_few_names_is_not_dropped_as_a_title(write, content, first, header):
    path = write(content)
    assert until_error(fl.CsvDataset(path, header=header), "not clear.*skip_header_lines") == []
    assert next(iter(fl.CsvDataset(path, header=header, skip_header_lines=0))) == first


def test_a_padded_title_is_skipped_where_the_header_is_plain_to_see(write):
    assert list(fl.CsvDataset(write("People,\n,\nname,town\nann,x\n"))) == [{"name": "ann", "town": "x"}]
    assert list(fl.CsvDataset(write("Sales,,\nland,2019,2020\nx,1,2\n"))) == [{"land": "x", "2019": 1, "2020": 2}]


def prices(write, form, *files):
    """A dataset of the second column of some files, each given as its rows."""
    paths = [write(f"item{rows[1:2] or ';'}price\n{rows}\n", f"{number}.csv") for number, rows in enumerate(files)]
    return fl.CsvDataset(paths, form, header=True).map(lambda *row: row[1] if len(row) > 1 else row[0]["price"])


each_form = pytest.mark.parametrize("form", [None, {"price": 0.0}, ["", 0.0]], ids=["inferred", "dict", "list"])


@each_form
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["a;1,5\nb;2.500", "c;2.500"], [1.5, 2500, 2500]),
        (["a;1,5", "b;2.500", "c;1,250"], [1.5, 2500, 1.25]),
        (["a;1,5", "b;2.5\nc;2.500"], [1.5, 2.5, 2.5]),
        (["a;1,5", "b,2.500"], [1.5, 2.5]),
        (["a;1,234.5", "b;1,250"], [1234.5, 1250]),
        (["a;2.5\nb;2.500", "c;1,5"], [2.5, 2.5, 1.5]),
        (["a,2.500", "b;1,5"], [2.5, 1.5]),
    ],
)
def test_a_file_that_does_not_show_how_numbers_are_written_follows_the_first(write, form, files, expected):
    ds = prices(write, form, *files)
    assert list(ds) == expected
    fl.testing.assert_resumable(ds)


@each_form
def test_a_file_with_no_rows_does_not_decide_how_numbers_are_written(write, form):
    assert list(prices(write, form, "", "a;1,5", "b;2.500")) == [1.5, 2500]


@each_form
def test_decimal_commas_that_put_the_first_file_in_doubt_are_an_error(write, form):
    assert until_error(prices(write, form, "a;2.500", "b;1,5"), r"1\.csv.*'2\.500'.*decimal=") == [2.5]


def test_declared_columns_need_no_look_at_the_files(write, tmp_path):
    assert fl.CsvDataset(fl.placeholder(str), [0.0]).output_types == (np.float32,)
    paths = iter([str(write("1\n", "0.csv")), str(write("2\n", "1.csv"))])
    assert list(fl.CsvDataset(fl.Dataset.from_generator(lambda: paths), [0.0])) == [(1,), (2,)]
    paths = [tmp_path / "absent", write("2\n", "1.csv")]
    names = fl.Dataset.from_tensor_slices(list(map(str, paths))).shard(2, 1)
    assert list(fl.CsvDataset(names, [0.0])) == [(2,)]


def test_delimiters_at_the_ends_of_rows_hide_no_value(write):
    assert list(fl.CsvDataset(write("1,2,\n3,,\n"), [0, 0])) == [(1, 2), (3, 0)]
    assert len(until_error(fl.CsvDataset(write("a,b\n1,2,\n3,4,\n5,6,7\n")), "line 4.*no name")) == 2
    assert len(until_error(fl.CsvDataset(write("a,b\n1,2,\n3,4,\n5,\n")), "line 4: it has 2 fields")) == 2
    assert len(until_error(fl.CsvDataset(write("a,b\nx,1\ny,2\nSmith, J,\n"), {"b": ""}), "line 4: it has 3")) == 2


def test_a_cr_inside_a_value_stays_there(write):
    for rows in "1,a\rb\n2,c\n", '1,"a\rb"\n2,c\n', '1,"a\rb"\r2,c\n':
        assert list(fl.CsvDataset(write("n,s\n" + rows))) == [{"n": 1, "s": "a\rb"}, {"n": 2, "s": "c"}]
    assert list(fl.CsvDataset(write("1\r2\r3\n"), [0])) == [(1,), (2,), (3,)]
    assert len(list(fl.CsvDataset(write("1,2\n" * 500 + "3,4\r" * 500), [0, 0]))) == 1000


@pytest.mark.parametrize(
    ("content", "count", "line"),
    [
        ('en\tde\nyes\tja\n"stop\thalt\nplease\tbitte\nnow"\tjetzt\n"a\tb\nc"\td\n', 3, 3),
        ('a,b,c\n1,2,"x\n3,4,y"\n', 1, 2),
        ('a\tb\n1\t"two\nlines"\n', 1, None),
        ('a,b\n1,"Dear Ann\nyes, do"\n', 1, None),
    ],
)
def test_a_quote_that_joins_whole_rows_is_warned_of_once(write, caplog, content, count, line):
    path = write(content)
    assert len(list(fl.CsvDataset(path).repeat(2))) == 2 * count
    assert [message.partition(":")[0] for message in caplog.messages] == [f"{path}, line {line}"] * bool(line)
    if line:
        assert "use_quote_delim=False" in caplog.text
        assert len(list(fl.CsvDataset(path, use_quote_delim=False))) == content.count("\n") - 1


def test_blank_rows_in_one_column_are_warned_of_once(write, caplog):
    assert list(fl.CsvDataset(write("4\n6\n\n\n", "sound.csv"), [-1])) == [(4,), (6,)]
    path = write("label\n4\n\n6\n\n7\n")
    assert len(list(fl.CsvDataset(path).repeat(2))) == 6
    (message,) = caplog.messages
    assert message.startswith(f"{path}, line 3: a blank row")
    assert "TextLineDataset(path, skip_header_lines=1).decode_csv" in message
    assert list(fl.TextLineDataset(path, skip_header_lines=1).decode_csv([-1])) == [(4,), (-1,), (6,), (-1,), (7,)]


def test_a_log_counts_columns_in_the_file_as_errors_do(write, caplog):
    list(fl.CsvDataset(write("1,x,true\n2,y,false\n"), header=False, select_cols=[2]))
    assert caplog.messages[0].startswith("Column 2 (counting from 0)")


def test_true_and_false_are_logged_with_the_argument_that_makes_them_bool(write, caplog):
    path = write("a,b\nTrue,false\nFALSE,\n")
    assert next(iter(fl.CsvDataset(path))) == {"a": "True", "b": "false"}
    assert ["{'a': bool}" in caplog.messages[0], "{'b': False}" in caplog.messages[1]] == [True, True]
    rows = [{"a": np.True_, "b": np.False_}, {"a": np.False_, "b": np.False_}]
    assert_same(list(fl.CsvDataset(path, {"a": bool, "b": False})), rows)


@pytest.mark.parametrize(
    ("text", "unit", "expected"),
    [
        ("2024-02-29", "D", "2024-02-29"),
        ("20240229", "D", "2024-02-29"),
        ("2024-02", "M", "2024-02"),
        ("1969-12-31T00:00:00", "D", "1969-12-31"),
        ("9999-12-31 23:59:59.5", "ms", "9999-12-31T23:59:59.500"),
        ("2024-01-01T00:30+01:00", "m", "2023-12-31T23:30"),
        ("2024-01-01T00:00:00.123456789Z", "ns", "2024-01-01T00:00:00.123456789"),
        ("2024-01-01T10:00", "D", "a unit that holds it"),
        ("2024-01-01T10:00:00.0001", "ms", "a unit that holds it"),
        ("9999-12-31", "ns", "a unit that holds it"),
        ("2262-04-11T23:47:16.9", "ns", "a unit that holds it"),
        ("2023-02-29", "D", "ISO 8601"),
        ("01/02/2024", "D", "ISO 8601"),
        ("today", "D", "ISO 8601"),
    ],
)
def test_times_are_exact_or_refused_whatever_their_neighbours(write, text, unit, expected):
    for neighbour in "", "junk\n":
        ds = fl.CsvDataset(write(f"{text}\n{neighbour}"), [f"datetime64[{unit}]"])
        if expected[0].isdigit():
            assert_same(next(iter(ds)), (np.datetime64(expected, unit),))
            assert_same(fl.decode_csv(text, [np.dtype(f"M8[{unit}]")]), (np.datetime64(expected, unit),))
        else:
            assert until_error(ds, f"line 1.*{expected}") == []


def test_other_ways_to_declare_columns(write):
    path = write("1,2\n")
    assert_same(list(fl.CsvDataset(path, [[], []])), [(np.float32(1), np.float32(2))])
    assert_same(list(fl.CsvDataset(path, np.zeros(2, np.int8))), [(np.int8(1), np.int8(2))])
    assert list(fl.CsvDataset(path, range(2))) == [(1, 2)]
    days = fl.CsvDataset(write("n,day\n1,\n2,2024-01-31\n"), {"day": np.datetime64("NaT", "D")})
    assert next(iter(days.batch(2)))["day"].astype(str).tolist() == ["NaT", "2024-01-31"]
    fl.testing.assert_resumable(days)
    with pytest.raises(fl.InvalidArgumentError, match="units"):
        fl.CsvDataset(path, [np.datetime64])


def test_each_of_many_columns_keeps_its_own_type_default_and_error(write):
    rows = [[f"c{n}" for n in range(600)], ["1", "0.5", "x", "007", "", ""] * 100, ["2", "", "y", "8", "", "z"] * 100]
    path = write("\n".join(map(",".join, rows)))
    declared = {"c4": 0.0, "c10": -0.0, "c599": 0}
    (row,) = until_error(fl.CsvDataset(path, declared), "line 3, column 'c599': 'z'")
    assert repr([row[f"c{n}"] for n in (4, 10, 594, 595, 596, 597)]) == repr(
        [np.float32(0.0), np.float32(-0.0), np.int64(1), np.float64(0.5), "x", "007"]
    )
