# DDL that is still queued when a subscription starts over, or when its filter is evaluated.
use strict;
use warnings FATAL => 'all';

use Replicate::Article;
use Replicate::Test;
use Test::More;

my ($pub, $sub) = replicated_pair(
	start_publisher(), start_subscriber(), 'queued', q{
	CREATE TYPE mood AS ENUM ('good', 'bad');
	CREATE TABLE diary (id int PRIMARY KEY, mood mood);
	INSERT INTO diary VALUES (1, 'good');
});

$pub->pause_subscription;
$pub->sql(q{ALTER TABLE diary ADD note text; INSERT INTO diary VALUES (2, 'bad', 'rain')});
$pub->call('reinitialize', 's');
$pub->call('resume_subscription', 's');
delivers($pub, $sub, 'reinitialize brings a column that was queued', diary => 'diary');

$pub->sql(q{SELECT replicate.add_article('p', 'diary', row_filter => $$mood = 'good'$$)});
$pub->sql(q{INSERT INTO diary VALUES (3, 'good')});
$pub->sync;
my $blocker = $sub->session('BEGIN; LOCK diary');
$pub->sql(q{INSERT INTO diary VALUES (4, 'good')});
$sub->blocked_pid;
$pub->sql(
	q{INSERT INTO diary VALUES (5, 'good'); ALTER TYPE mood RENAME VALUE 'good' TO 'fine';
	  INSERT INTO diary VALUES (6, 'fine'), (7, 'bad')});
$blocker->quit;
delivers(
	$pub, $sub,
	'a label is renamed while the agent lags',
	diary => "diary WHERE mood = 'fine'");

done_testing();
