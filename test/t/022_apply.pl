# Applying to a subscriber whose tables are not just the publisher's.
use strict;
use warnings FATAL => 'all';

use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'own_columns');
$sub->sql(
	"ALTER TABLE item ADD mine text NOT NULL DEFAULT 'default';
	 UPDATE item SET mine = 'was ' || id");
$pub->backlog(
	"UPDATE item SET note = 'changed' WHERE id = 1;
	 UPDATE item SET id = 20 WHERE id = 2;
	 DELETE FROM item WHERE id = 3;
	 INSERT INTO item VALUES (3, 'again'), (4, 'new')");
$pub->sync;
is( $sub->sql('SELECT * FROM item ORDER BY id'),
	"1|changed|was 1\n3|again|default\n4|new|default\n20|two|was 2",
	"the subscriber's own column stays with its row");

($pub, $sub) = replicated_pair($publisher, $subscriber, 'triggers');
$sub->sql(
	q{
	CREATE TABLE audit (n serial, what text);
	CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$
	BEGIN
		INSERT INTO public.audit (what)
		VALUES (concat_ws(' ', TG_NAME, TG_OP, coalesce(NEW.id, OLD.id), NEW.note));
		RETURN NULL;
	END $$;
	CREATE TRIGGER ordinary AFTER INSERT OR UPDATE OR DELETE ON item
		FOR EACH ROW EXECUTE FUNCTION audit();
	CREATE TRIGGER replica AFTER INSERT OR UPDATE OR DELETE ON item
		FOR EACH ROW EXECUTE FUNCTION audit();
	ALTER TABLE item ENABLE REPLICA TRIGGER replica;
});
$pub->backlog(
	"INSERT INTO item VALUES (9, 'a');
	 UPDATE item SET note = 'b' WHERE id = 9;
	 UPDATE item SET note = 'c' WHERE id = 1;
	 DELETE FROM item WHERE id = 9");
$pub->sync;
is( $sub->sql("SELECT string_agg(what, ', ' ORDER BY n) FROM audit"),
	'replica INSERT 9 a, replica UPDATE 9 b, replica UPDATE 1 c, replica DELETE 9',
	'only a replica trigger fires, for every change and in order');

# A cast would cut the value short without a word.
($pub, $sub) = replicated_pair($publisher, $subscriber, 'narrow');
$sub->sql('ALTER TABLE item ALTER note TYPE varchar(5), ALTER id TYPE bigint');
$pub->sql("INSERT INTO item VALUES (4, 'four'); UPDATE item SET note = 'uno' WHERE id = 1");
converges($pub, $sub, 'columns of another type take values that fit');

for my $change (
	"INSERT INTO item VALUES (5, 'much too long')",
	"UPDATE item SET note = 'far too long' WHERE id = 1")
{
	my ($command) = split / /, $change;
	my $before = $sub->contents;

	$sub->sql('ALTER TABLE item ALTER note TYPE varchar(5)');
	$pub->sql("BEGIN; UPDATE item SET note = '$command'::char(3) WHERE id = 2; $change; COMMIT");
	stops_with($pub, qr/item.*too long|too long.*item/s, "$command of a value that does not fit");
	is_deeply($sub->contents, $before, 'nothing of its transaction is applied');

	$sub->sql('ALTER TABLE item ALTER note TYPE text');
	$pub->call('resume_subscription', 's');
	converges($pub, $sub, 'it is delivered once the column is wider');
	$pub->sql('UPDATE item SET note = left(note, 5)');
	$pub->sync;
}

$pub->call('alter_publication', 'p', 'false');
$pub->sql("ALTER TABLE item ADD extra int; INSERT INTO item VALUES (6, 'six', 6)");
stops_with($pub, qr/extra/, 'a column that the subscriber lacks');
$sub->sql('ALTER TABLE item ADD extra int');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'delivery goes on once it is added');

$sub->sql('ALTER TABLE item RENAME TO misplaced');
$pub->sql('DELETE FROM item WHERE id = 6');
stops_with($pub, qr/item/, 'a table that the subscriber lacks');
$sub->sql('ALTER TABLE misplaced RENAME TO item');
$pub->call('resume_subscription', 's');
converges($pub, $sub, 'delivery goes on once it is back');

# Values of user-defined types travel as text, and must not depend on either side's settings.
my $oddities = q{
	CREATE TYPE stamped AS (day date, span interval, ratio float8);
	CREATE TABLE item (id int PRIMARY KEY, value stamped);
	INSERT INTO item VALUES (1, ('2020-02-03', '-1 day -2 hours', 0.1::float8 + 0.2));
	ALTER DATABASE settings SET DateStyle = 'SQL, DMY';
	ALTER DATABASE settings SET IntervalStyle = sql_standard;
	ALTER DATABASE settings SET extra_float_digits = -3;
};
($pub, $sub) = database_pair($publisher, $subscriber, 'settings', $oddities);
$sub->sql(
	"ALTER DATABASE settings SET DateStyle = 'SQL, MDY';
	 ALTER DATABASE settings SET default_transaction_isolation = serializable;
	 ALTER DATABASE settings SET search_path = ''");
$pub->publish;
$pub->subscribe($sub);
$pub->sync;
$pub->sql('INSERT INTO item SELECT 2, value FROM item');
converges($pub, $sub, "neither database's settings change a value");

SKIP:
{
	skip 'virtual generated columns need PostgreSQL 18', 1 if $publisher->pg_version < 18;

	($pub, $sub) = replicated_pair(
		$publisher, $subscriber, 'virtual', q{
		CREATE TABLE keyed (id int PRIMARY KEY, twice int GENERATED ALWAYS AS (2 * n) VIRTUAL, n int);
		CREATE TABLE keyless (LIKE keyed INCLUDING GENERATED);
		INSERT INTO keyed (id, n) VALUES (1, 1), (2, 2);
	});
	$pub->sql('INSERT INTO keyless (id, n) SELECT id, n FROM keyed;'
		  . join('', map { "UPDATE $_ SET n = 5; DELETE FROM $_ WHERE id = 1;" } qw(keyed keyless))
	);
	converges($pub, $sub, 'virtual generated columns');
}

done_testing();
