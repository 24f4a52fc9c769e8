# Repairs in delivery that meet a second difficulty.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_subscriber();

# The unique violation is the trigger's, so it says nothing about where the rows are.
my ($pub, $sub) = replicated_pair($publisher, $subscriber, 'misleading');
$sub->sql(
	q{
	UPDATE item SET id = 7 WHERE id = 1;
	CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql
		AS $$ BEGIN RAISE unique_violation USING MESSAGE = 'refused by a trigger'; END $$;
	CREATE TRIGGER refuse AFTER UPDATE ON item EXECUTE FUNCTION refuse();
	ALTER TABLE item ENABLE ALWAYS TRIGGER refuse;
});
$pub->sql("UPDATE item SET id = 7, note = 'moved' WHERE id = 1");
like(
	$pub->error($pub->sync_call),
	qr/\A\z|has stopped.*refused by a trigger/,
	'a move of a missing row to an occupied key is repaired or stops with the cause');
$sub->sql('DROP TRIGGER refuse ON item');
$pub->call('resume_subscription', 's');
$pub->sync;
is_deeply($sub->contents, $pub->contents, 'and arrives in the end');

# By the time of the repair, the key belongs to another row.
($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'reused', q{
	CREATE TABLE document (id int PRIMARY KEY, n int, body text);
	ALTER TABLE document ALTER body SET STORAGE EXTERNAL;
	INSERT INTO document VALUES (1, 0, repeat('a', 9000));
});
$sub->sql('DELETE FROM document');
$pub->backlog(
	"UPDATE document SET n = 1;
	 UPDATE document SET id = 2;
	 INSERT INTO document VALUES (1, 0, repeat('b', 9000))");
ok( $sub->wait_for(
		"SELECT string_agg(concat(id, n, left(body, 1)), ' ' ORDER BY id) FROM document",
		'10b 21a'),
	"a repaired row does not keep another row's out-of-line value");

# Looking the row up on the publisher reads its key, which runs the domain's check.
($pub, $sub) = replicated_pair(
	$publisher, $subscriber, 'checked', q{
	CREATE ROLE tenant;
	GRANT CREATE ON SCHEMA public TO tenant;
	SET ROLE tenant;
	CREATE FUNCTION tell() RETURNS bool LANGUAGE plpgsql
		AS $$ BEGIN RAISE LOG 'checked as %', current_user; RETURN true; END $$;
	CREATE DOMAIN told AS int CHECK (public.tell());
	CREATE TABLE document (id told[] PRIMARY KEY, n int, body text);
	ALTER TABLE document ALTER body SET STORAGE EXTERNAL;
	INSERT INTO document VALUES ('{1}', 0, repeat('a', 9000));
});
$sub->sql('DELETE FROM document');
$pub->sql('UPDATE document SET n = 1');
converges($pub, $sub, 'a repair by a key that holds a domain', conflicts => 'update_missing');
unlike(
	slurp_file($publisher->logfile),
	qr/LOG: +checked as (?!tenant)/,
	"runs the owner's code only as the owner");

done_testing();
