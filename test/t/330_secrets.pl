# Passwords and rows stay out of logs, views and dumps, whatever part a database plays.
use strict;
use warnings FATAL => 'all';
use PostgreSQL::Test::Utils;
use Replicate::Pull;
use Replicate::Test;
use Test::More;

my ($shared) = run_command([qw(pg_config --sharedir)]);
my $has_statistics = -e "$shared/extension/pg_stat_statements.control";
my $node = start_publisher(
	'node',
	'log_statement = all',
	'log_min_duration_statement = 0',
	'log_parameter_max_length_on_error = -1',
	$has_statistics
	? ( "shared_preload_libraries = 'replicate, pg_stat_statements'",
		'pg_stat_statements.track = all')
	: ());
$node->safe_psql(
	'postgres', 'CREATE ROLE plain; CREATE ROLE reader LOGIN IN ROLE pg_read_all_data;
	CREATE ROLE monitor IN ROLE pg_monitor; CREATE ROLE auditor IN ROLE reader, monitor');
$node->safe_psql(
	'template1', 'ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO plain;
	ALTER DEFAULT PRIVILEGES GRANT ALL ON FUNCTIONS TO plain; CREATE EXTENSION replicate');

my %db =
  map { $_ => Replicate::Database->create($node, $_) } qw(hub site puller source distributor);
my ($hub, $puller) = @db{qw(hub puller)};
my %dsn = map { $_ => $db{$_}->dsn . ' password=sesame' } keys %db;

$hub->sql('CREATE EXTENSION pg_stat_statements') if $has_statistics;
$hub->sql("CREATE TABLE item (id int PRIMARY KEY, note text); INSERT INTO item VALUES (1, 'one')");
$hub->publish;
$hub->subscribe($dsn{site}, name => 'w', updates => 'queued', publisher_dsn => $dsn{hub});
pull($puller, $dsn{hub}, local_dsn => 'password=sesame');
$hub->sync('w');
$db{distributor}->call('add_publisher', 'source', $dsn{source});
$puller->sql("INSERT INTO item VALUES (2, 'classified')");
$hub->sql("INSERT INTO item VALUES (2, 'classified too')");
$hub->wait_for("SELECT count(*) = 1 FROM replicate.conflicts WHERE local_row::text ~ 'classified'");

# A column needs two values to be sampled.
$_->sql(
	"INSERT INTO replicate.dormant_definitions
	 SELECT jsonb_build_object('subscriptions', ARRAY[jsonb_build_object('dsn', 'password=ses' || 'ame')])
	   FROM generate_series(1, 2);
	 ANALYZE; DELETE FROM replicate.dormant_definitions") for values %db;

# All that a role can read of the extension's relations and of their statistics.
sub seen_by
{
	my ($role) = @_;
	my $script = <<"SQL";
CREATE FUNCTION pg_temp.contents(source text) RETURNS SETOF text LANGUAGE plpgsql AS \$\$ BEGIN
	RETURN QUERY EXECUTE format('SELECT %L || r::text FROM %s r', source || ': ', source);
	EXCEPTION WHEN insufficient_privilege THEN END \$\$;
SET SESSION AUTHORIZATION $role;
SELECT pg_temp.contents(oid::regclass::text) FROM pg_class
 WHERE relnamespace = 'replicate'::regnamespace AND relkind IN ('r', 'p', 'v', 'm');
SELECT pg_temp.contents('(SELECT * FROM pg_stats WHERE schemaname = ''replicate'')');
SELECT pg_temp.contents('(SELECT s.* FROM pg_statistic s JOIN pg_class c ON c.oid = starelid
                           WHERE relnamespace = ''replicate''::regnamespace)');
SQL
	return map { split /\n/, $_->sql($script) } values %db;
}

my $secret = qr/sesame|classified|^replicate\.(?:queue_\d|conflict)/;
my @all = seen_by('DEFAULT');
for my $source (
	qw(subscription_settings pull_settings publisher_settings writer_links conflicts queue_0))
{
	ok((grep { /^replicate\.$source: / && /$secret/ } @all),
		"a superuser finds secrets in $source");
}
is_deeply([ seen_by('plain') ], [], 'an ordinary role reads nothing, despite default privileges');
is_deeply([ grep { /$secret/ } seen_by($_) ], [], "$_ reads no password, queue or conflict")
  for qw(reader monitor auditor);
is( $hub->sql(
		'GRANT SELECT ON replicate.conflicts TO reader; SET ROLE reader;
		 SELECT count(*) FROM replicate.conflicts'),
	1,
	'a grant opens the conflicts');

my $open = q{
	SELECT c.oid::regclass FROM pg_class c
	 WHERE relnamespace = 'replicate'::regnamespace AND relkind IN ('r', 'v')
	   AND has_table_privilege('plain', oid, 'INSERT, UPDATE, DELETE, TRUNCATE, TRIGGER');
	SELECT proname FROM pg_proc
	 WHERE pronamespace = 'replicate'::regnamespace AND has_function_privilege('plain', oid, 'EXECUTE')
	 ORDER BY 1};

# Each function that is open to all, with a call and all that an ordinary role gets from it.
my %public = (
	announce_sources => [ 'SELECT replicate.announce_sources()', qr/^$/ ],
	definitions_to_dump => [ 'SELECT replicate.definitions_to_dump()', qr/^$/ ],
	is_sender => [ "SELECT replicate.is_sender('any', gen_random_uuid())", qr/^f$/ ],
	origin => [
		"SELECT replicate.origin() = system_identifier || '/' || oid
		   FROM pg_control_system(), pg_database WHERE datname = current_database()", qr/^t$/
	],
	relay_pull => [ "CALL replicate.relay_pull('%s', false)", qr/permission denied to pull/ ],
	serve_pull => [ "CALL replicate.serve_pull('%s', NULL)", qr/permission denied to pull/ ]);
my $request =
	'{"protocol": 1, "name": "n", "publication": "p", "is_new": true, "secret": "'
  . '0' x 32
  . '", "calls": [{"function": "create_subscription"}]}';

is($db{$_}->sql($open), join("\n", sort keys %public), "nothing else is open on the $_")
  for sort keys %db;
for my $function (sort keys %public)
{
	my ($call, $expected) = @{ $public{$function} };
	my ($status, $output, $messages) =
	  $node->psql('hub', 'SET SESSION AUTHORIZATION plain;' . $call =~ s/%s/$request/r);
	like($status ? $messages : $output, $expected, "$function tells an ordinary role nothing");
}

# However a call is written, and whether or not it works.
my $dsn = $hub->dsn;
for my $statement (
	"SELECT replicate.check_setup('$dsn password=sesame')",
	"SELECT \"replicate\".\"check_setup\" /* ( */ (dsn => '$dsn password = ''open sesame''')",
	"SELECT replicate.check_setup(E'$dsn sslpassword=\\'it\\\\\\'s sesame\\'')",
	"SELECT replicate.check_setup(\$a\$$dsn password=\$\$sesame\$a\$)",
	"SELECT replicate.check_setup('$dsn password=' || 'sesame')",
	"SELECT replicate.check_setup(format('$dsn password=%s', 'sesame'))",
	"SELECT replicate.check_setup('postgresql://me:sesame\@/hub')",
	"SET search_path = replicate; SELECT CHECK_SETUP('postgresql:///hub?password=sesame')",
	"DO \$\$ BEGIN PERFORM replicate.check_setup('$dsn password=sesame'); END \$\$",
	"EXPLAIN SELECT replicate.check_setup('$dsn password=sesame')",
	"SELECT replicate.check_setup(dns => '$dsn password=sesame')",
	"SELECT replicate.check_setup(dsn 'a' '$dsn password=sesame')",
	"SELECT replicate.check_setup('$dsn password=sesame",
	"SELECT replicate.create_subscription('s', 'p', '', '$dsn password=sesame')",
	"SELECT replicate.alter_subscription('w', schedule => '$dsn password=sesame')",
	"SELECT replicate.switchover('$dsn password=sesame', 'w')",
	"SET ROLE plain; SELECT replicate.add_peer('p', 'n', '$dsn password=sesame')")
{
	# The client's own report quotes the line of an error.
	my (undef, $errors) = run_command([ qw(psql -X -v VERBOSITY=terse -c), $statement, $dsn ]);
	unlike($errors, qr/sesame/, "no error shows the password of: $statement");
}

# pgbench sends the string as a parameter, or in a prepared statement that is analyzed only once.
my $script = PostgreSQL::Test::Utils::tempdir . '/script';
my $is_hidden =
  "SELECT 1 / (query !~ 'ses[a]me')::int FROM pg_stat_activity WHERE pid = pg_backend_pid()";
append_to_file(
	$script,
	"SELECT replicate.check_setup(:dsn);
	 SELECT ($is_hidden) FROM replicate.check_setup('$dsn password=sesame');");
ok($hub->start(qw(pgbench -n -t 2 -M prepared -f), $script, '-D', "dsn=$dsn{hub}")->finish,
	'pg_stat_activity does not show the password of a running call');

my $session = $node->background_psql('hub', on_error_stop => 0);
$session->query("SELECT replicate.check_setup(dns => '$dsn password=sesame')");
like($hub->sql("SELECT query FROM pg_stat_activity WHERE query ~ 'dn[s] =>'"),
	qr/password=\*+'/, 'nor of one that has failed');
$session->quit;

SKIP:
{
	skip 'pg_stat_statements is not installed', 1 if !$has_statistics;
	is( $hub->sql(
			"SELECT count(*) > 0, min(query) FILTER (WHERE query ~ 'ses[a]me') FROM pg_stat_statements"
		),
		't|',
		'nor does pg_stat_statements');
}

for my $name (sort keys %db)
{
	my ($dump) = run_command([ 'pg_dump', $db{$name}->dsn ]);
	ok($dump =~ /dump complete/ && $dump !~ /sesame/, "nor a dump of the $name");
}

my @evasions = (
	"/* check_setup('password= */ SELECT 'seen 1' -- ')",
	"SELECT \$\$check_setup('password=\$\$, 'seen 2'",
	"SELECT 1 AS \"check_setup('password=\", 'seen 3'",
	"SELECT replicate.check_setup('password=\\'), 'seen 4'");
run_command([ qw(psql -X -c), $_, $dsn ]) for @evasions;
$node->stop;

my @log = split /\n/, slurp_file($node->logfile);
is_deeply([ grep { /sesame/ } @log ], [], 'nor the log of all statements and their parameters');
is(scalar(grep { /statement: .*'seen \d'/ } @log), scalar @evasions, 'which hides nothing else');

done_testing();
