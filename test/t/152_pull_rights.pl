# A role that may pull a publication gets its rows and nothing else.
use strict;
use warnings FATAL => 'all';

use PostgreSQL::Test::Utils;
use Replicate::Pull;
use Replicate::Test;
use Test::More;

my $publisher = start_publisher();
my $subscriber = start_puller();
my ($pub, $sub) = pull_pair(
	$publisher, $subscriber, 'rights', q{
	CREATE TABLE item (id int PRIMARY KEY, region text NOT NULL, note text);
	INSERT INTO item VALUES (1, 'north', '1'), (2, 'north', '2'), (7777, 'south', '3');
	CREATE TABLE payroll (id int PRIMARY KEY);
	CREATE ROLE north LOGIN; CREATE ROLE south LOGIN});
$pub->sql(
	q{
	SELECT replicate.create_publication('q', '{payroll}'), replicate.create_publication('p', '{}');
	SELECT replicate.add_article('p', 'item',
	           row_filter => $$note::int > 0 AND region = replicate.parameter('region')$$)});
my $north = $pub->dsn . ' user=north';

sub as_role
{
	my ($role, $sql) = @_;
	return "SET SESSION AUTHORIZATION $role; $sql";
}

sub ids
{
	return $sub->sql('SELECT array_agg(id ORDER BY id) FROM item');
}

# Grants.
fails_with(
	$sub, pull_call($north),
	qr/permission denied to pull/,
	qr/grant_publication\('p', 'north'\)/,
	'a role needs a grant');
fails_with(
	$pub,
	"SELECT replicate.grant_publication('p', 'nobody')",
	qr/"nobody" does not exist/,
	qr/\S/, 'which needs a role');
$pub->call('grant_publication', 'p', $_, qq({"region": "$_"})) for qw(north south);
is($pub->sql('SELECT count(*) FROM replicate.grants'), 2, 'the grants are listed');
fails_with(
	$sub,
	pull_call($north, publication => 'q'),
	qr/permission denied/,
	qr/grant/, 'a grant is for one publication');
fails_with(
	$sub,
	pull_call($north, parameters => '{"region": "south"}'),
	qr/set parameter "region"/,
	qr/north/, 'its parameters cannot be overridden');

pull($sub, $north);
$pub->sql("INSERT INTO item VALUES (3, 'north', '4'), (8888, 'south', '5')");
$sub->sync;
is(ids(), '{1,2,3}', 'the role gets its rows, without a right to the table');

for my $case (
	[ q{alter_subscription('s', parameters => '{"region": "south"}')}, qr/parameter "region"/ ],
	[ q{alter_subscription('s', apply_delay => '10 years')}, qr/to delay/ ],
	[ q{validate('s', condition => '1 / (id - 7777) = 0')}, qr/for a condition/ ],
	[ q{resync('s', direction => 'to_publisher')}, qr/to bring rows back/ ],
	[ q{diff('s', 'payroll')}, qr/not published/ ])
{
	fails_with($sub, "SELECT replicate.$case->[0]", $case->[1], qr/\S/, "refused: $case->[0]");
}
$sub->sql(q{SELECT replicate.alter_subscription('s', parameters => '{}')});
is($pub->sql("SELECT parameters ->> 'region' FROM replicate.subscriptions"),
	'north', 'nor can a granted parameter be taken away');

# Comparisons show the subscriber nothing of the other rows, not even the range of their keys.
configure($subscriber, 'log_statement', 'all');
$sub->sql("DELETE FROM item WHERE id = 2; INSERT INTO item VALUES (7, 'south', '0')");
$pub->sql(
	"INSERT INTO item SELECT g, 'south', '1' FROM generate_series(8000, 8200) g; ANALYZE item");
is($sub->sql("SELECT array_agg(kind ORDER BY key) FROM replicate.diff('s', 'item')"),
	'{missing,extra}', 'the role can compare');
is($sub->sql("SELECT inserted, deleted FROM replicate.resync('s')"), '1|1', 'and mend');
ok(slurp_file($subscriber->logfile) !~ /['{,](7777|8888)['},]/, 'no withheld key is sent');
configure($subscriber, 'log_statement');

# Another role cannot touch the subscription, with or without its secret.
my $secret = $sub->sql('SELECT secret FROM replicate.pull_settings');
for my $case ([ $secret, 'permission denied' ], [ '0' x 32, 'has been dropped' ])
{
	my $request = qq({"protocol": 1, "name": "s", "secret": "$case->[0]",
	                  "calls": [{"function": "drop_subscription"}]});

	like($pub->sql(as_role('south', "CALL replicate.serve_pull('$request', NULL)")),
		qr/$case->[1]/, "another role's call: $case->[1]");
	like($pub->error(as_role('south', "CALL replicate.relay_pull('$request', true)")),
		qr/$case->[1]/, "another role's link: $case->[1]");
}
is( $pub->sql(
		as_role(
			'south',
			"CALL replicate.serve_pull('{}', NULL); SELECT user, current_setting('is_superuser')")
	) =~ s/.*\n//r,
	'south|off',
	'a call leaves its session with the rights that it had');
like(
	$pub->error(as_role('south', "BEGIN; CALL replicate.serve_pull('{}', NULL)")),
	qr/only for the agent/,
	'and cannot be kept open');
my $lingering = qq({"protocol": 1, "secret": "$secret",
                    "calls": [{"function": "pause_subscription"}, {"function": "wait_for_sync"}]});
like(
	$pub->sql(as_role('north', "CALL replicate.serve_pull('$lingering', NULL)")),
	qr/too many calls/,
	'nor wait with the lock of a change');
my $other = Replicate::Database->create($subscriber, 'other');
$other->sql('CREATE EXTENSION replicate');
fails_with(
	$other,
	pull_call($pub->dsn . " user=$_"),
	qr/already exists/,
	qr/name/, "$_ cannot take the name over") for qw(north south);

# What the subscriber says of its columns is not run on the publisher.
$sub->sql(
	q{
	ALTER TABLE item ALTER id TYPE bigint;
	ALTER FUNCTION format_type RENAME TO real_format_type;
	CREATE FUNCTION pg_catalog.format_type(oid, int) RETURNS text
	RETURN CASE WHEN $1 = 20 THEN 'bigint + 1' ELSE real_format_type($1, $2) END});
is($sub->sql("SELECT missing + extra + different FROM replicate.validate('s')"),
	0, "a type's name is not taken from the subscriber");
$sub->sql(
	'CREATE OR REPLACE FUNCTION pg_catalog.format_type(oid, int) RETURNS text RETURN NULL::text');
like(
	$pub->error("SELECT replicate.validate('s')"),
	qr/ERROR: .*answer/,
	'an answer without a value is an error');
$sub->sql(
	'DROP FUNCTION format_type; ALTER FUNCTION real_format_type RENAME TO format_type;
	 ALTER TABLE item ALTER id TYPE int');

# A subscriber that does not answer cannot hold the publisher's DDL up.
my $lock = $sub->session('BEGIN; LOCK item');
my $validation = $sub->start_sql("SELECT replicate.validate('s')");
$sub->blocked_pid;
configure($publisher, 'replicate.link_timeout', '3 s');
is($pub->error('ALTER TABLE item ADD size int'), '', 'DDL gets past a comparison that hangs');
configure($publisher, 'replicate.link_timeout');
$validation->finish;
$lock->quit;
$sub->sync;
like(slurp_file($publisher->logfile), qr/held up a statement/, 'since the link is ended for it');

# An error that quotes a withheld row stays on the distributor.
$pub->sql("INSERT INTO item VALUES (9999, 'south', 'confidential')");
$sub->wait_for_state('stopped');
like($pub->status('last_error'), qr/confidential/, 'the distributor shows why a filter fails');
my $told = join "\n", $sub->status('*'), $sub->error($sub->sync_call),
  $sub->error("SELECT replicate.resync('s')");
like($told, qr/withheld.*withheld.*withheld/s, 'the subscriber is told that there is an error');
unlike($told, qr/confidential|9999/, 'but not of the row');
$pub->sql(
	q{
	DELETE FROM item WHERE id = 9999;
	SELECT replicate.reinitialize('s')});

# A grant is changed, and taken back.
$pub->sql('DELETE FROM item WHERE id BETWEEN 8000 AND 8200');
$pub->call('grant_publication', 'p', 'north', '{"region": "south"}');
$sub->sync;
is(ids(), '{7777,8888}', 'the subscription follows a new grant');
$pub->call('revoke_publication', 'p', 'north');
stops_with($sub, qr/permission denied to pull/, 'a revoked grant');
wait_for_reason($pub, qr/its subscriber/);
$pub->sql("INSERT INTO item VALUES (4, 'south', '1')");
$pub->call('grant_publication', 'p', 'north', '{"region": "south"}');
ok($sub->wait_for('SELECT count(*) = 3 FROM item'), 'a new grant lets it go on by itself');

$pub->sql('ALTER ROLE north RENAME TO polar');
$pub->call('grant_publication', 'p', 'polar', '{"region": "north"}');
$sub->sql("SELECT replicate.alter_subscription('s', dsn => '" . $pub->dsn . " user=polar')");
$sub->sync;
is(ids(), '{1,2,3}', 'it follows the grant of a role that has been renamed');
$pub->sql('ALTER ROLE polar RENAME TO north');

# A withheld row need not fit the subscriber's types.
$pub->sql(
	q{
	CREATE TABLE part (id bigint, kind text, item int REFERENCES item, PRIMARY KEY (id, kind));
	INSERT INTO part VALUES (1, 'a', 1), (77777777777, 'a', 7777);
	SELECT replicate.create_publication('parts', '{}');
	SELECT replicate.add_article('parts', 'item', row_filter => $$region = 'north'$$);
	SELECT replicate.add_article('parts', 'part', join_filter => 'item')});
my $narrow = Replicate::Database->create($subscriber, 'narrow');
$narrow->sql('CREATE TABLE part (id int, kind text, item int, PRIMARY KEY (id, kind))');
$pub->subscribe($narrow, name => 'narrow', publication => 'parts');
$pub->sync('narrow');
$narrow->sql('DELETE FROM part');
is($pub->sql("SELECT inserted FROM replicate.resync('narrow', '{part}')"),
	1, 'a comparison casts only what a join filter lets through');
$pub->call('drop_subscription', 'narrow');
$pub->call('drop_publication', 'parts');

# On the subscriber, a lesser role needs passwords, and gets no rights from its subscription.
for my $node ($publisher, $subscriber)
{
	unlink $node->data_dir . '/pg_hba.conf';
	$node->append_conf('pg_hba.conf', "local all south,clerk scram-sha-256\nlocal all all trust");
	$node->restart;
}
$pub->sql("ALTER ROLE south PASSWORD 'sesame1'; ALTER TABLE item OWNER TO south");
$other->sql(
	q{
	CREATE ROLE clerk LOGIN PASSWORD 'sesame2';
	GRANT CREATE ON DATABASE other TO clerk; GRANT SET ON PARAMETER session_replication_role TO clerk;
	CREATE TABLE item (id int PRIMARY KEY, region text NOT NULL, note text, size int);
	ALTER TABLE item OWNER TO clerk;
	GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA replicate TO clerk});
my $south = $pub->dsn . ' user=south password=sesame1';
my @clerks = (name => 't', init => 'nosync');
fails_with(
	$other,
	as_role('clerk', pull_call($south, @clerks, local_dsn => $_)),
	qr/cannot log in/,
	qr/password/, "a lesser role cannot log in with '$_'"
) for '', 'user=' . $sub->sql('SELECT user') . ' password=any';
push @clerks, local_dsn => 'password=sesame2';
fails_with(
	$other,
	as_role('clerk', pull_call("$north password=any", @clerks)),
	qr/password is required/,
	qr/\S/, "nor dial with the server's credentials");
$other->sql(as_role('clerk', pull_call($south, @clerks) . ';' . $other->sync_call('t')));
is($other->sql('SELECT count(*) FROM item'), 3, 'with both passwords it pulls');

$sub->sql('GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA replicate TO clerk');
fails_with(
	$sub,
	as_role('clerk', "SELECT replicate.alter_subscription('s', dsn => '$south')"),
	qr/must be owner/,
	qr/role/, "it cannot redirect another's subscription");
unlike(
	join('',
		(map { $_->sql('TABLE replicate.subscriptions; TABLE replicate.status') } $pub, $other),
		map { slurp_file($_->logfile) } $publisher, $subscriber),
	qr/sesame/,
	'no password is shown or logged');

done_testing();
