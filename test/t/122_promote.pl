# The publisher is lost under load, a subscriber takes its place, and it comes back.
use strict;
use warnings FATAL => 'all';

use Replicate::Backlog qw(enqueue);
use Replicate::Roles;
use Replicate::Test;
use Test::More;

my ($east, $west, $plain) = (start_publisher('east'), start_publisher('west'), start_subscriber());
my ($old, $new) = replicated_pair($east, $west, 'ledger', $LEDGER);
my %others = map { $_ => Replicate::Database->create($plain, $_) } qw(texas forgotten);
$old->subscribe($others{$_}, name => $_) for sort keys %others;
$old->sync($_) for sort keys %others;
my $promote = runbook('promote', tx1 => $others{texas});

fails_with(
	$old,
	runbook('rejoin', ny1 => $old),
	qr/not been promoted/,
	qr/switchover/, 'nothing to rejoin');
ok(takes_writes($old), 'which fences nothing');

# The subscriber misses the last transactions, of which another has some.
my $writers = start_writers($old, $old);
wait_for_writes($writers);
$old->pause_subscription;
wait_for_writes($writers);
$old->sync('texas');
$old->pause_capture;
wait_for_writes($writers);
$east->stop('immediate');
$east->start;
my ($committed) = stop_writers($writers);
$old->sql("SELECT replicate.resume_subscription('s')");
$east->stop('immediate');
my $unsent = lost_rows($new, $committed);
cmp_ok(scalar @$unsent, '>=', 40, 'committed transactions are missing');
like($new->sql(runbook('positions')), qr/^s\|\w+\/\w+\|/, 'the position can be read');

fails_with(
	$new,
	$promote =~ s/promote\('s'/promote('t'/r,
	qr/not the subscriber of "t"/,
	qr/listed/, 'a wrong name');
fails_with(
	$new,
	$promote =~ s/"texas"/"ohio"/r,
	qr/not the subscriber of "ohio"/,
	qr/Name/, 'also of another');
like(notices($new, $promote), qr/"texas" is ahead/,
	'promotion warns of a subscriber that is ahead');
fails_with($new, $promote, qr/not the subscriber/, qr/\S/, 'and happens once');

$writers = start_writers($new, $new);
wait_for_writes($writers);
$new->sql('CREATE TABLE later AS SELECT 1 AS id');
$new->sync('texas');

$east->start;
$old->call('resume_capture');
$old->sql("INSERT INTO entry (tag) VALUES ('stray')");
stops_with($old, qr/promoted|adopted/, 'the former publisher');
$old->wait_for("SELECT state FROM replicate.status WHERE subscription = 'texas'", 'stopped');
$old->call('reinitialize', 's');
stops_with($old, qr/promoted|adopted/, 'which cannot start over');
$old->call('adopt');
$old->call('resume_subscription', 's');
stops_with($old, qr/promoted|adopted/, 'or adopt');
is($_->sql("SELECT count(*) FROM entry WHERE tag = 'stray'"), 0, 'it delivers nothing')
  for $new, $others{texas};

fails_with(
	$old,
	runbook('rejoin', ny1 => $others{texas}),
	qr/does not lead to the publisher/,
	qr/Name/, 'rejoining by a wrong way');
my $count = $old->sql(runbook('rejoin', ny1 => $old));
my $listing = $old->sql(runbook('unsent'));
my @listed = $listing =~ /INSERT INTO public\.entry .*'([-\w]{36}|stray)'/g;
my %is_listed = map { $_ => 1 } @listed;
is_deeply([ grep { !$is_listed{$_} } @$unsent, 'stray' ], [], 'the unsent changes are kept');
is_deeply(lost_rows($new, \@listed), \@listed, 'and no others');
is(scalar @listed, scalar keys %is_listed, 'each once');
is( $count,
	$old->sql('SELECT count(DISTINCT lsn) FROM replicate.unsent_changes'),
	'their number is returned');
ok(!takes_writes($old), 'the former publisher is fenced');
is($old->sql('SELECT count(*) FROM replicate.status'), 0, 'and has no subscriptions');

$new->sync($_) for 's', sort keys %others;
wait_for_writes($writers);
($committed, my $errors) = stop_writers($writers);
is($errors, '', 'the new publisher meets no duplicate key');
is_deeply(lost_rows($new, $committed), [], 'and loses no row');
$new->sync($_) for 's', sort keys %others;
is_deeply($_->contents, $new->contents, "$_->{name} is equal to it")
  for $old, @others{ sort keys %others };

# A former publisher knows its publication. The lost one's session is in the middle of a transaction.
my $lock = $old->session('BEGIN; SELECT FROM total FOR UPDATE');
$new->sql('UPDATE total SET entries = -1');
$old->blocked_pid;
$old->sql("SELECT replicate.promote('s')");
$lock->quit;
is($old->sql('SELECT publication, whole_database FROM replicate.publications'),
	'p|t', 'and publishes it again');
ok(takes_writes($old), 'without the fence');
is($new->sql(runbook('rejoin', ny1 => $new)), 1, 'that transaction counts as unsent');
$old->sync;
$old->sql(runbook('switchover', ny1 => $old));
$new->sql("INSERT INTO entry (tag) VALUES ('last')");
$new->sync($_) for 's', sort keys %others;
is_deeply($_->contents, $new->contents, "after a switchover $_->{name} is equal")
  for $old, $others{texas};

$_->sql('DROP EXTENSION replicate') for $old, $new;

# An ordinary role has delivered, a transaction was skipped, and the other subscribers come later.
($old, $new) = database_pair($east, $west, 'later', $LEDGER);
my ($late, $branch) = map { Replicate::Database->create($plain, $_) } qw(late branch);
$new->sql(
	'CREATE ROLE repl LOGIN; GRANT CREATE ON DATABASE later TO repl;
	 GRANT SET ON PARAMETER session_replication_role TO repl; GRANT CREATE ON SCHEMA public TO repl');
$old->sql(
	"CREATE ROLE repl; ALTER TABLE total OWNER TO repl;
	 SELECT replicate.create_publication('p', tables => '{total}');
	 SELECT replicate.create_publication('q', tables => '{}');
	 SELECT replicate.add_article('q', 'total', row_filter => 'id = 1')");
$old->subscribe($new->dsn . ' user=repl');
$old->subscribe($late, name => 'texas');
$old->subscribe($branch, name => 'branch', publication => 'q');
$old->sync($_) for qw(s texas branch);
fails_with(
	$old,
	runbook('switchover', ny1 => $old),
	qr/no superuser/,
	qr/subscriber_tables OWNER TO/,
	'an ordinary role');
$old->pause_subscription;
$new->sql('ALTER SCHEMA replicate OWNER TO CURRENT_USER');
like($new->error("CREATE EXTENSION replicate; SELECT replicate.promote('s')"),
	qr/superuser/, 'whose tables are not trusted');
$new->sql(runbook('own'));
$old->sql("SELECT replicate.alter_subscription('s', dsn => '${\ $new->dsn}')");
my ($skipped) = enqueue($old, 'INSERT INTO total VALUES (2, 0)');
$old->call('skip_transaction', 's', $skipped);
$old->call('resume_subscription', 's');
$old->sql('INSERT INTO total VALUES (3, 0)');
$old->sync($_) for qw(s texas);

$promote = runbook('promote', tx1 => $branch) =~ s/"texas"/"branch"/r;
fails_with(
	$new, $promote,
	qr/another publication/,
	qr/Leave it out/,
	'a filtered subscriber gets no more');
$new->sql('BEGIN;' . runbook('promote', tx1 => $late) . 'ROLLBACK');
$old->sql('INSERT INTO total VALUES (4, 0)');
is($old->error($old->sync_call('texas') . ';' . $old->sync_call),
	'', 'a rehearsal shuts nobody out');

$new->sql("SELECT replicate.promote('s', 'p')");
$new->subscribe($late, name => 'renamed', init => 'nosync');
$new->sync('renamed');
$old->sql('INSERT INTO total VALUES (5, 0)');
like($old->error($old->sync_call('texas')),
	qr/promoted/, 'a subscriber that is added later shuts it out');
is($old->sql(runbook('rejoin', ny1 => $old)), 2, 'a skipped transaction counts as unsent');
is($new->sql('SELECT subscription FROM replicate.status ORDER BY 1'),
	"renamed\ns", 'no subscriber is added twice');
$new->sql("CREATE TABLE added (id int PRIMARY KEY); SELECT replicate.add_article('p', 'added')");
$new->sync($_) for qw(s renamed);
is_deeply($late->contents, $new->contents, 'the later subscriber is equal');
fails_with(
	$old,
	'INSERT INTO added VALUES (1)',
	qr/cannot write/,
	qr/publisher/, 'a new article is fenced');

# The former publisher is restored to before a switchover, and takes writes.
$west->backup('before');
$new->sql("INSERT INTO added SELECT generate_series(1, 1000)");
$new->sql(runbook('switchover', ny1 => $new));
restore($west, 'before');
$new->sql('INSERT INTO added VALUES (0)');
like($new->sql(runbook('rejoin', ny1 => $new)),
	qr/\A[1-9]?\z/, 'it does not claim to have sent all');
$old->sync;
is($new->sql('SELECT count(*), min(id) FROM added'), '1000|1', 'and is mended');

($old, $new) =
  database_pair($east, $west, 'listed', 'CREATE TABLE kept (id int); CREATE TABLE gone (id int)');
$old->publish(tables => '{kept,gone}');
$old->subscribe($new);
$old->sync;
$old->call('drop_article', 'p', 'gone');
$new->wait_for('SELECT count(*) = 1 FROM replicate.subscriber_tables WHERE has_left');
$new->sql("CREATE EXTENSION replicate; SELECT replicate.promote('s')");
is($new->sql('SELECT table_name FROM replicate.articles'),
	'public.kept', 'a table that had left the publication stays out');

done_testing();
