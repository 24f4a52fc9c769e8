# Procedures whose calls travel in place of their rows.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Test;
use Test::More;

my $servers = [ start_publisher(), start_subscriber('subscriber', 'track_commit_timestamp = on') ];

# Only a call fills the table "calls", which is not published.
my $calls = 'CREATE TABLE calls (id serial, what text, xid xid8 DEFAULT pg_current_xact_id());';
my $schema = $calls . q{
	CREATE TABLE item (id int PRIMARY KEY, n numeric);
	INSERT INTO item SELECT g, 0 FROM generate_series(1, 100) g;
	CREATE PROCEDURE raise_by(amount numeric, lowest int DEFAULT 0) LANGUAGE plpgsql AS $$ BEGIN
	    INSERT INTO calls (what) VALUES ('raise');
	    UPDATE item SET n = n + amount WHERE id > lowest;
	    IF amount < 0 THEN RAISE 'negative'; END IF; END $$;
	CREATE PROCEDURE clear(OUT cleared int, INOUT note text, VARIADIC ids int[]) LANGUAGE plpgsql AS $$ BEGIN
	    INSERT INTO calls (what) VALUES (note);
	    UPDATE item SET n = 0 WHERE id = ANY (ids); cleared := cardinality(ids); END $$;
	CREATE PROCEDURE in_steps() LANGUAGE plpgsql AS $$ BEGIN
	    INSERT INTO calls (what) VALUES ('steps');
	    UPDATE item SET n = n + 1; COMMIT; UPDATE item SET n = n + 1; END $$;
	CREATE PROCEDURE scatter() LANGUAGE sql AS $$ UPDATE item SET n = random() $$;
	CREATE PROCEDURE stamp() LANGUAGE sql AS $$ UPDATE item SET n = extract(epoch FROM now()) $$;
};

scenario $servers, 'calls', $schema, sub {
	my ($pub, $sub) = @_;
	my $other = Replicate::Database->create($servers->[1], 'other');
	my $made =
	  "WITH c AS (DELETE FROM calls RETURNING *) SELECT string_agg(what, ' ' ORDER BY id) FROM c";

	$sub->sql($calls);
	add_article($pub, 'item');
	add_article($pub, $_, replicate_execution => 'true')
	  for qw(raise_by clear in_steps scatter stamp);
	$pub->call('create_publication', 'rows', '{item}');
	$pub->subscribe($sub);
	$pub->subscribe($other, name => 't', publication => 'rows');
	$pub->sync($_) for qw(s t);

	$pub->sql(
		'BEGIN; INSERT INTO item VALUES (0, 0); CALL raise_by(1); INSERT INTO item VALUES (101, 0); COMMIT'
	);
	$pub->sync;
	is($sub->sql('SELECT count(*) FROM calls'), 1, 'the call is made on the subscriber');
	is($sub->sql('SELECT count(DISTINCT pg_xact_commit_timestamp(xmin)) FROM item'),
		1, 'in one transaction with the rest');
	$sub->sql($made);

	for my $case (
		[
			'named and volatile arguments',
			'CALL raise_by(lowest => 50, amount => random()::numeric)', 'raise'
		],
		[ 'OUT and VARIADIC arguments', "CALL clear(NULL, 'it''s', 1, 2, 3)", "it's" ],
		[
			'variables as arguments',
			q{DO $$ DECLARE c int; s text := 'note'; BEGIN CALL clear(c, s, VARIADIC '{4}');
			  UPDATE item SET n = c WHERE id = 5; END $$}, 'note'
		],
		[
			'a call that fails and is caught',
			q{DO $$ BEGIN CALL raise_by(-1); EXCEPTION WHEN raise_exception THEN
			  UPDATE item SET n = 7 WHERE id = 7; CALL raise_by(2); END $$}, 'raise'
		],
		[
			'a call that is rolled back',
			'BEGIN; SAVEPOINT s; CALL raise_by(1); ROLLBACK TO s; DELETE FROM item WHERE id = 8; COMMIT',
			''
		],
		[ 'a procedure that commits sends its rows', 'CALL in_steps()', '' ],
		[ 'so does one that draws random numbers', 'CALL scatter()', '' ],
		[ 'and one that reads the clock', 'CALL stamp()', '' ])
	{
		my ($name, $sql, $expected) = @$case;

		$pub->sql($sql);
		delivers($pub, $sub, $name, item => 'item');
		is($sub->sql($made), $expected, "$name: the calls made there");
	}
	$pub->sync('t');
	is( rows_of($other, 'item'),
		rows_of($pub, 'item'),
		'a subscriber of another publication gets the rows');

	# The call does not see row 200, which is delivered before it.
	my $session = $pub->session('BEGIN; CALL raise_by(1, 100)');
	$pub->sql('INSERT INTO item VALUES (200, 0)');
	$session->query_safe('COMMIT');
	$session->quit;
	$pub->sync;
	is($pub->sql('SELECT count(*) FROM replicate.requested_checks'), 1,
		'a comparison is scheduled');
	$pub->sql('UPDATE replicate.requested_checks SET not_before = now()');
	$pub->call('resume_subscription', 's');
	ok( $sub->wait_for('SELECT n FROM item WHERE id = 200', '0'),
		'which mends what a call does otherwise there');

	$sub->sql($made);
	alter_article($pub, 'raise_by', replicate_execution => 'false');
	$pub->sql('CALL raise_by(1)');
	$pub->sync;
	is( rows_of($sub, 'item', 'calls'),
		rows_of($pub, 'item', 'calls WHERE false'),
		'it can be turned off');
};

scenario $servers, 'rights', q{
	CREATE ROLE clerk; CREATE ROLE guest; GRANT CREATE ON SCHEMA public TO clerk; SET ROLE clerk;
	CREATE TABLE item (id int PRIMARY KEY, n int);
	CREATE TABLE part (id int REFERENCES item ON DELETE CASCADE);
	CREATE TABLE numbered (id serial PRIMARY KEY);
	INSERT INTO item VALUES (1, 0), (2, 0), (3, 0); INSERT INTO part VALUES (1), (2);
	GRANT ALL ON item TO guest;
	CREATE PROCEDURE remove(victim int) LANGUAGE plpgsql AS $$ BEGIN DELETE FROM item WHERE id = victim; END $$;
	CREATE PROCEDURE number() BEGIN ATOMIC INSERT INTO numbered DEFAULT VALUES; END;}, sub {
	my ($pub, $sub) = @_;
	my %expected = map { $_ => $_ } qw(item part numbered);

	$pub->call('drop_publication', 'p');
	$pub->publish;
	alter_article($pub, $_, replicate_execution => 'true') for qw(remove number);
	$pub->subscribe($sub);
	$pub->sync;
	$pub->sql('CALL remove(1); CALL number(); CALL number()');
	delivers($pub, $sub, "a call's cascades are repeated, and a sequence's values are sent",
		%expected);

	$sub->sql(
		q{CREATE OR REPLACE PROCEDURE remove(victim int) LANGUAGE plpgsql
		AS $$ BEGIN RAISE 'called as %', current_user; END $$});
	$pub->sql('SET ROLE guest; CALL remove(3)');
	delivers($pub, $sub, "a caller without the owner's rights sends rows", %expected);
	$pub->sql('CALL remove(2)');
	stops_with($pub, qr/called as clerk/, "a call that fails there, as its procedure's owner");
	$pub->sql(
		"SELECT replicate.skip_transaction('s', lsn) FROM replicate.pending_transactions('s')");
	$pub->call('resume_subscription', 's');
	$pub->call('apply_skipped', 's');
	delivers($pub, $sub, 'can be skipped and made good', %expected);
};

done_testing();
