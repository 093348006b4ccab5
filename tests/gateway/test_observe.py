from kvtide_service.gateway.observe import MAX_CAUSE_CHARS, Observer, Outcome


def test_a_name_from_the_body_cannot_fill_the_log(caplog):
    Observer(every_request=False).ended(Outcome("id", {}, status=400, cause="documents[0]." + "x" * 100_000), 0)
    assert [len(record.fields["cause"]) for record in caplog.records] == [MAX_CAUSE_CHARS]
