import pytest

from rtd.access import Scope, Tokens
from rtd.errors import ForbiddenError, InvalidInputError, NotFoundError, UnavailableError
from tests.access.scene import write_tokens

TOKEN = "0123456789abcdef"


@pytest.fixture
def grant_for(tmp_path):
    return lambda lines: Tokens(write_tokens(tmp_path, lines.replace("TOKEN", TOKEN))).grant_of(TOKEN)


def test_the_lines_of_a_token_add_up(grant_for):
    grant = grant_for("write TOKEN shop.* orders  # hr.*\nread TOKEN hr.staff shop.carts\nadmin TOKEN shop.drafts")
    scopes = {
        Scope.ADMIN: ["shop.drafts"],
        Scope.WRITE: ["shop.carts", "shop.new", "orders", "default.orders"],
        Scope.READ: ["hr.staff"],
        Scope.PUBLIC: ["hr.pay", "hr.orders", "Orders", "SHOP.carts", "shop2.carts", "shop", "staff", "orders2"],
    }
    for scope, names in scopes.items():
        assert [grant.scope_on(name) for name in names] == [scope] * len(names)
    assert (grant.anywhere, grant.everywhere) == (Scope.ADMIN, Scope.PUBLIC)


def test_a_line_without_tables_covers_all(grant_for):
    grant = grant_for("read TOKEN\nwrite TOKEN orders")
    assert grant.reads_everything
    assert (grant.scope_on("a.b"), grant.scope_on("orders")) == (Scope.READ, Scope.WRITE)


def test_text_that_names_no_table_is_in_no_database(grant_for):
    grant = grant_for("read TOKEN default.* shop.*")
    assert not any(map(grant.may_read, ["source m", "shop.a.b", "shop./../hr.db/pay", "shop.", ""]))


@pytest.mark.parametrize("tables", ["*", "*.*", "*.orders", "shop.", "shop.o*", "a,b", "a.b.c", "s3cr3t/s3cr3t="])
def test_a_wrong_list_is_refused_by_its_line_and_not_quoted(grant_for, tables):
    with pytest.raises(InvalidInputError, match="line 2: after the token, name tables") as refused:
        grant_for(f"read TOKEN\nread TOKEN orders {tables}")
    assert "s3cr3t" not in str(refused.value)


def test_a_refusal_names_the_table_only_for_a_limited_token(grant_for):
    with pytest.raises(ForbiddenError, match=r"^this takes the write scope; the token has read$"):
        grant_for("read TOKEN").check(Scope.WRITE, "orders")
    limited = grant_for("read TOKEN orders")
    with pytest.raises(ForbiddenError, match=r"^this takes the write scope on default\.orders; the token has read$"):
        limited.check(Scope.WRITE, "orders")
    with pytest.raises(NotFoundError, match=r"^there is no table default\.other$"):
        limited.check(Scope.WRITE, "other")


def test_a_fault_of_storage_names_no_hidden_folder(grant_for):
    error = UnavailableError("cannot list s3://lake/hr.db/pay/: '/lake/hr.db', and s3://lake/shop.db/orders/schema")
    assert grant_for("read TOKEN").message_of(error) == str(error)
    told = grant_for("read TOKEN shop.orders").message_of(error)
    assert told == "cannot list s3://lake/.../: '/lake/...', and s3://lake/shop.db/orders/schema"
