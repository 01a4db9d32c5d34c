from farro.codec import get_codec
from farro.system_messages import HandlerRecord, TypeRecord

FORMAT_1_ROW = b"""{
    "name": "counter",
    "handlers": [
        {"message": "Add", "description": "", "takes": {"type": "object"}, "gives": {"const": 1}}
    ]
}"""


def test_a_format_1_registry_row_decodes_with_its_schemas():
    codec = get_codec(TypeRecord)
    record = codec.decode(FORMAT_1_ROW)
    assert record.handlers == [
        HandlerRecord("Add", "", message_schema={"type": "object"}, reply_schema={"const": 1})
    ]
    assert codec.decode(codec.encode(record)) == record
